"""Through the command, against a Hub on loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from dataclasses import replace

import httpx
import pytest
from huggingface_hub import metadata_load

from tests.support import run_command, wait_until
from tests.support.space_hub import TOKEN, SpaceHub
from tests.support.tasks import examples, labelled, save_classifier, save_method
from tokenpace import Engine, InputError, ModelError, Request
from tokenpace.engine.core.stream import Job
from tokenpace.engine.hosting.space.contents import OWN_PRESETS, SpaceContents, write_out
from tokenpace.engine.hosting.space.hardware import Hardware
from tokenpace.engine.models.store import Conversion, ModelStore
from tokenpace.ui.cli.main import main

TARGET = "org/tiny@openvino/fp32"


@pytest.fixture
def hub(llama):
    hub = SpaceHub()
    hub.models["org/tiny"] = llama
    yield hub
    hub.stop()


@pytest.fixture
def create(hub, tmp_path):
    env = hub.environment(tmp_path / "hf")
    return lambda arguments, **more: run_command("space", "create", "me/demo", *arguments.split(), env=env | more)


@pytest.fixture
def stored(hub, home, converted):
    """The Hub's model, as if it had been converted here."""
    built = shutil.copytree(converted("fp32"), home / "models/built")
    return ModelStore(home).publish(Conversion("org/tiny", hub.revision, "fp32", {}), built, ["openvino_model.bin"])


def test_what_is_published_is_the_dry_run_and_answers_with_no_hub(hub, create, stored, home, tmp_path):
    private = "Nobody else may read this"
    (home / "presets").mkdir()
    (home / "presets/mine.toml").write_text(
        f'[models.mine]\nmodel = "org/tiny"\ntemplate = "own"\ndescription = "{private}"\n'
        f'[templates.own]\njinja = "{{{{ messages[0].content }}}}"\n[workloads.diary]\nprompt = "{private}"'
    )
    (stored / "notes.txt").write_text(private)
    dry = create("-m mine@auto/fp32 --dry-run out --json", HF_TOKEN="")
    assert (json.loads(dry.stdout)["targets"], hub.writes) == ([TARGET], [])
    out = tmp_path / "out"
    written = {path.relative_to(out).as_posix(): path.read_bytes() for path in out.rglob("*") if path.is_file()}

    result = create("-m mine@auto/fp32 --bucket me/data --private")
    assert f"{hub.url}/spaces/me/demo" in result.stdout, result.stderr
    space = hub.spaces["demo"]
    assert space["files"] == written
    assert (space["visibility"], space["hardware"], hub.buckets) == (
        "private",
        "cpu-basic",
        {"data": {"private": True}},
    )
    assert space["volumes"] == [{"type": "bucket", "source": "me/data", "mountPath": "/data"}]
    for secret in (private, TOKEN, str(tmp_path)):
        assert not [name for name, content in written.items() if secret.encode() in content]
    assert tomllib.loads(written["tokenpace/presets/yours.toml"].decode())["models"]["space-1"]["template"] == "own"

    env = os.environ | hub.environment(tmp_path / "empty") | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": ""}
    env |= {"SPACE_ID": "me/demo", "GRADIO_SERVER_NAME": "127.0.0.1", "GRADIO_SERVER_PORT": "0"}
    env |= {"TOKENPACE_HOME": str(tmp_path / "wiped"), "TOKENPACE_BUCKET": str(tmp_path)}
    with subprocess.Popen([sys.executable, out / "app.py"], env=env, stderr=subprocess.PIPE, text=True) as app:
        try:
            url = next(found[0] for line in app.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+", line)))
            wait_until(lambda: httpx.get(f"{url}/v1/models", timeout=60).json()["data"])
            body = {"model": TARGET, "prompt": "Hi", "max_tokens": 2, "temperature": 0}
            assert httpx.post(f"{url}/v1/completions", json=body, timeout=60).json()["usage"]["completion_tokens"] == 2
        finally:
            app.terminate()
    assert not list((tmp_path / "wiped").rglob("openvino_model.*"))


@pytest.mark.slow
def test_cost_and_overwriting_need_consent_and_other_settings_stay(hub, create):
    unasked = create("-m org/tiny --hardware t4-small")
    assert (unasked.returncode, "costs money" in unasked.stderr, hub.writes) == (2, True, [])

    hub.refuse = "commit"
    failed = create("-m org/tiny --hardware t4-small --yes --private")
    assert failed.returncode == 1 and "storage limit" in failed.stderr and "--overwrite" in failed.stderr
    space = hub.spaces["demo"]
    assert space["hardware"] == "cpu-basic"

    hub.refuse, hub.writes = None, []
    again = create("-m org/tiny")
    assert (again.returncode, "exists" in again.stderr, hub.writes) == (2, True, [])

    config = b'[serve]\ntargets = ["m@box", "org/tiny"]\n[endpoints.box]\nurl = "http://127.0.0.1/v1"'
    space["files"] = {"config.toml": config, "supplied/models/old/x.bin": b"", "notes.md": b"mine", OWN_PRESETS: b""}
    space["volumes"] = [{"type": "bucket", "source": "me/data", "mountPath": "/data"}]
    assert create("--hardware t4-small --yes --overwrite").returncode == 0
    steps = [step for route in hub.writes for step in route if step in ("pause", "commit", "restart")]
    assert steps == ["pause", "commit", "restart"], "two servers would write to the bucket at once"
    assert (space["hardware"], space["sleepTimeSeconds"], space["visibility"]) == ("t4-small", 3600, "private")
    assert tomllib.loads(space["files"]["config.toml"].decode()) == {
        "serve": {"targets": ["m@box", "org/tiny@cuda/auto"]},
        "endpoints": {"box": {"url": "http://127.0.0.1/v1"}},
    }
    assert ("notes.md" in space["files"], "supplied/models/old/x.bin" in space["files"]) == (True, False)
    assert OWN_PRESETS in space["files"]


@pytest.mark.slow
def test_a_bad_token_and_whatever_would_expose_others_are_refused(hub, create):
    assert "hf auth login" in create("-m org/tiny@cpu", HF_TOKEN="hf_wrong").stderr
    hub.buckets["data"] = {"private": False}
    assert "is public" in create("-m org/tiny@cpu --bucket me/data").stderr
    assert not hub.spaces
    files = {"config.toml": b'[users]\nann = "a password"'}
    hub.spaces["demo"] = {"visibility": "private", "hardware": "cpu-basic", "volumes": [], "files": files}
    assert "has passwords" in create("--overwrite --public").stderr
    files["config.toml"] = b""
    assert "earlier commits" in create("--overwrite --public").stderr


@pytest.mark.slow
def test_zero_gpu_has_its_own_pins_and_weights_come_at_build_time(hub, create, tmp_path):
    assert create("-m org/tiny --hardware zerogpu --dry-run out").returncode == 0
    card, pins = metadata_load(tmp_path / "out/README.md"), (tmp_path / "out/requirements.txt").read_text().split()
    assert [pin for pin in pins if pin.startswith("torch")] == ["torch==2.13.0", "torchvision==0.28.0"]
    ((model, files, revision),) = map(str.split, card["preload_from_hub"])
    assert (card["python_version"], model, revision) == ("3.12.12", "org/tiny", hub.revision)
    assert {"config.json", "tokenizer.json", "model.safetensors"} <= set(files.split(","))

    hub.gated.add("org/tiny")
    assert "HF_TOKEN secret" in create(f"-m org/tiny -m {TARGET} --hardware zerogpu --dry-run gated").stderr
    assert not (tmp_path / "gated/supplied/models").exists()
    assert "preload_from_hub" not in metadata_load(tmp_path / "gated/README.md")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("demo --dry-run out", "OWNER/NAME"),
        ("me/demo --bucket a/b/c --dry-run out", "not a bucket's name"),
        ("me/demo --hardware tpu --dry-run out", "t4-small"),
        ("me/demo --sleep-after 10 --dry-run out", "for paid hardware"),
        ("me/demo --dry-run ..", "not an empty folder"),
        ("me/demo -m . --dry-run out", "Upload it to the Hub"),
        ("me/demo -m model@box --dry-run out", "remote endpoint"),
    ],
)
def test_bad_input_is_refused_before_anything_is_fetched(arguments, message, capsys):
    with pytest.raises(SystemExit) as exit:
        main(["space", "create", *arguments.split()])
    assert (exit.value.code, message in capsys.readouterr().err) == (2, True)


@pytest.mark.slow
def test_what_the_space_cannot_hold_or_run_is_refused(engine, llama, monkeypatch):
    source = engine.router.local.placer.library.find(str(llama))
    large = replace(source, name="org/large", parameters=2 * 10**9)
    monkeypatch.setattr(engine.router.local.placer.library, "find", lambda name: large)

    def contents(target, supply=True, hardware="cpu-basic"):
        return SpaceContents(engine, [target], Hardware(hardware), supply, {}, private=True)

    assert not contents("org/large", supply=False).supplied
    with pytest.raises(InputError, match="--no-supply"):
        contents("org/large")
    with pytest.raises(ModelError, match="cpu-basic has no GPU"):
        contents("org/large@cuda")
    with pytest.raises(InputError, match="No target would use the GPU"):
        contents("org/large@openvino", hardware="t4-small")


def test_a_task_goes_into_a_space_and_its_examples_only_into_a_private_one(engine, tmp_path, monkeypatch):
    seen = save_classifier(engine).method.seen
    write_out(SpaceContents(engine, ["task:sorter"], Hardware("cpu-basic"), True, {}).gather(Job()), tmp_path / "out")
    assert seen[0] not in (tmp_path / "out/supplied/tasks/sorter/task.json").read_text()
    save_method(engine, "shots", name="examples", model="org/tiny", examples=examples(labelled(3)), shots=2)
    with pytest.raises(InputError, match="holds your examples"):
        SpaceContents(engine, ["task:shots"], Hardware("cpu-basic"), True, {})
    monkeypatch.setenv("TOKENPACE_SUPPLIED", str(tmp_path / "out/supplied"))
    with Engine(tmp_path / "space") as space:
        assert space.generate(Request(target="task:sorter", prompt="a plum")).text == "fruit"


def test_supplied_models_are_listed_and_never_removed(stored, home, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENPACE_SUPPLIED", str(home))
    with Engine(tmp_path / "other") as engine:
        (model,) = engine.models.stored()
        with pytest.raises(InputError, match="only read"):
            engine.models.remove(model)
        assert [found.folder for found in engine.models.stored()] == [stored]
