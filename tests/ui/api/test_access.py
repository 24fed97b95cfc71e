import re
import shutil
import signal

import httpx
import openai
import pytest

from tests.support import run_command, start_command, wait_until
from tests.support.hub import Hub
from tokenpace import Engine, Target
from tokenpace.engine.hosting.served import ServedTargets

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]  # /v1/completions is deprecated
HI = {"prompt": "Hi", "max_tokens": 1}


def test_only_named_models_are_served_and_paths_stay_unknown(script, serve, llama, roomy_llama, tmp_path):
    twin = shutil.copytree(llama, tmp_path / "llama")
    client = openai.OpenAI(base_url=serve(f"{llama}@cpu", f"{twin}@cpu/bf16") + "/v1", api_key="none")
    first, second = [model.id for model in client.models.list()]
    assert first == "llama@cpu" and re.fullmatch(r"llama-\w{6}@cpu/bf16", second)
    assert client.models.retrieve(second).id == client.completions.create(model=second, **HI).model == second
    assert client.completions.create(model=f"{llama}@cpu", **HI).model == "llama@cpu/fp32"
    errors = set()
    for name in (roomy_llama, tmp_path / "absent", ".", "~", "roomy", "llama@openvino/int8", "llama@other", "", "a\0"):
        with pytest.raises(openai.NotFoundError) as refusal:
            client.completions.create(model=str(name), **HI)
        errors.add((refusal.value.code, refusal.value.message))
    assert [code for code, _ in errors] == ["model_not_found"]


def test_a_stored_conversion_is_served_and_preloaded_and_no_other_is_made(serve, shared_engine, converted, llama):
    converted("fp16")
    stored = shared_engine.models.stored()
    client = openai.OpenAI(base_url=serve(engine=shared_engine) + "/v1", api_key="none")
    assert "llama@openvino/fp16" in [model.id for model in client.models.list()]
    shared_engine.models.unload()
    ServedTargets(shared_engine).preload(Target(str(llama), "openvino", "fp16"))
    assert [str(model.target) for model in shared_engine.models.loaded()] == [f"{llama}@openvino/fp16"]
    assert client.completions.create(model="llama@openvino/fp16", **HI).usage.prompt_tokens > 0
    assert client.completions.create(model="llama", **HI).model.startswith("llama@openvino/")
    assert [model.name for model in shared_engine.models.stored()] == [model.name for model in stored]


def test_a_remote_target_is_served_only_if_it_was_named(script, serve, url, tmp_path):
    with Engine(tmp_path / "front", endpoints={"lab": f"{url}/v1"}) as front:
        client = openai.OpenAI(base_url=serve("llama@lab", engine=front) + "/v1", api_key="none")
        reply = client.completions.create(model="llama@lab", prompt="Hi", n=2)
        assert (reply.model, [choice.text for choice in reply.choices]) == ("llama@lab", [script.reply] * 2)
        assert reply.usage.completion_tokens == 2 * (len(script.ids()) - 1)
        with pytest.raises(openai.NotFoundError, match="/v1/models lists"):
            client.completions.create(model="llama@cpu@lab", **HI)
        with pytest.raises(openai.BadRequestError, match="logprobs"):
            client.completions.create(model="llama@lab", logprobs=1, **HI)


def test_preloading_converts_nothing(engine, llama):
    ServedTargets(engine).preload(Target(str(llama), "openvino", "fp16"))
    assert engine.models.loaded() == engine.models.stored() == []


def test_another_website_cannot_use_it(script, http, url):
    body = {"model": "llama", **HI}
    for origin in ("https://other.invalid", "null", "http://127.0.0.1:1"):
        assert http.post("/v1/completions", json=body, headers={"Origin": origin}).status_code == 403
    renamed = {"Origin": "http://other.invalid", "Host": "other.invalid"}
    assert http.post("/v1/completions", json=body, headers=renamed).status_code == 403
    assert http.post("/v1/completions", json=body, headers={"Content-Type": "text/plain"}).status_code == 415
    asking = {"Origin": "https://other.invalid", "Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in http.options("/v1/completions", headers=asking).headers
    assert script.steps == 0
    assert http.post("/v1/completions", json=body, headers={"Origin": url}).status_code == 200


def test_the_command_serves_page_and_api_and_leaves_the_hub_alone(llama, tmp_path):
    hub = Hub()
    hub.models = {"org/here": llama, "org/there": llama}
    cache = tmp_path / "hub"
    shutil.copytree(llama, cache / "models--org--here/snapshots" / hub.revision)
    (cache / "models--org--here/refs").mkdir()
    (cache / "models--org--here/refs/main").write_text(hub.revision)
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(cache), "TOKENPACE_API_KEY": "sesame\n"}
    with start_command("serve", "--port", 0, "-m", "org/here@cpu", env=env) as process:
        try:
            url = next(match[0] for line in process.stderr if (match := re.search(r"http://[\d.:]+", line)))
            assert [httpx.get(url + path, timeout=60).status_code for path in ("", "/health", "/metrics")] == [200] * 3
            with pytest.raises(openai.AuthenticationError):
                openai.OpenAI(base_url=f"{url}/v1", api_key="sesam").models.list()
            assert httpx.post(f"{url}/v1/completions", json={}, timeout=60).status_code == 401
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="sesame")
            assert wait_until(lambda: "org/here@cpu/bf16" in [model.id for model in client.models.list()])
            assert client.models.retrieve("org/here@cpu/fp32").id == "org/here@cpu/fp32"
            assert client.completions.create(model="org/here", **HI).model == "org/here@cpu/fp32"
            for name in ("org/there", "org/here@openvino", "smollm2-135m"):
                with pytest.raises(openai.NotFoundError):
                    client.completions.create(model=name, **HI)
            paths = client.get("/openapi.json", cast_to=object)["paths"]
            assert set(paths) >= {"/chat/completions", "/responses", "/completions", "/messages", "/models"}
        finally:
            process.send_signal(signal.SIGINT)
            log = process.communicate(timeout=60)[1]
            hub.stop()
    assert hub.requests == [] and "Traceback" not in log and "sesame" not in log


def test_an_empty_key_is_refused():
    result = run_command("serve", "--api-key", " ")
    assert (result.returncode, "API key" in result.stderr) == (2, True)
