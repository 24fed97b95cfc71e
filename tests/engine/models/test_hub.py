import json
import shutil

import pytest

from tokenpace import InputError, ModelError
from tokenpace.ui.cli.main import main

pytestmark = pytest.mark.slow


@pytest.fixture
def command(hub, capsys):
    """Runs a command with `--json` in this process, and gives what it printed."""

    def command(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([*arguments, "--json"])
        printed = capsys.readouterr()
        assert not ended.value.code, printed.err
        return json.loads(printed.out)

    return command


def test_each_refusal_has_its_own_message(hub, engine, llama, monkeypatch):
    hub.models["org/gated"] = llama
    hub.gated.add("org/gated")
    cases = [("org/nothing", InputError, "no such model"), ("org/gated", ModelError, "is gated")]
    for name, error, message in [*cases, ("not an id", InputError, "OWNER/NAME")]:
        with pytest.raises(error, match=message):
            engine.models.check(name)
    with monkeypatch.context() as offline, pytest.raises(ModelError, match="cannot be reached"):
        offline.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        engine.models.check("org/gated")
    hub.stop()
    with pytest.raises(ModelError, match="cannot be reached"):
        engine.models.check("org/gated")


def test_fit_is_known_before_the_weights_are_downloaded(hub, command, llama):
    hub.models["org/tiny"] = llama
    report = command("models", "check", "org/tiny", "--memory-budget", "1500kB")
    fits = {option["target"]: option["fits"] for option in report["options"]}
    assert (fits["org/tiny@cpu/fp32"], fits["org/tiny@cpu/bf16"]) == (False, True)
    assert report["download_bytes"] == (llama / "model.safetensors").stat().st_size
    assert not [path for path in hub.requests if "safetensors" in path]


def test_an_export_on_the_hub_runs_then_works_offline(hub, command, converted, llama, tmp_path):
    for precision in ("fp16", "int8"):
        shutil.copytree(
            converted(precision), tmp_path / "repo" / precision.upper(), ignore=shutil.ignore_patterns("token*")
        )
    hub.models |= {"org/export": tmp_path / "repo", "org/base": llama}
    hub.cards["org/export"] = {"base_model": "org/base"}
    arguments = ("generate", "Hi", "-m", "org/export", "--max-tokens", "4")
    online = command(*arguments)
    assert (online["target"], online["revision"]) == ("org/export@openvino/int8", hub.revision)
    assert not [path for path in hub.requests if path.endswith(("FP16/openvino_model.bin", ".safetensors"))]
    hub.requests.clear()
    assert command(*arguments)["token_ids"] == online["token_ids"]
    assert hub.requests == []
    assert [model["name"] for model in command("models", "list")] == ["org/export"]
    one = command("models", "convert", "org/export/FP16")
    assert (one["target"], hub.requests[-1].endswith("FP16/openvino_model.bin")) == (
        "org/export/FP16@openvino/fp16",
        True,
    )
    command("models", "remove", "org/export", "--download")
    assert command("models", "list") == []


def test_a_hub_models_card_does_not_lead_to_a_folder_of_this_machine(hub, engine, llama, tmp_path):
    hub.models["org/bare"] = shutil.copytree(
        llama, tmp_path / "bare", ignore=shutil.ignore_patterns("token*", "*.jinja")
    )
    hub.cards["org/bare"] = {"base_model": str(llama)}
    with pytest.raises(InputError, match="has no tokenizer"):
        list(engine.models.convert("org/bare@cpu"))
    list(engine.models.convert("org/bare@cpu", tokenizer=str(llama)))


def test_a_newer_revision_is_taken_when_asked_for(hub, command, llama):
    hub.models["org/tiny"] = llama

    def revision(*flags):
        return command("models", "convert", "org/tiny@cpu", *flags)["revision"]

    assert revision() == "a" * 40
    hub.revision = "b" * 40
    assert revision() == "a" * 40
    assert revision("--update") == "b" * 40


def test_a_search_finds_gguf_repositories_and_vision_models(hub, engine, llama):
    hub.listings = {
        "a/tiny-gguf": {"tags": ["gguf"], "gguf": {"total": 5000}},
        "a/tiny-vision": {"pipeline_tag": "image-text-to-text"},
        "a/tiny-painter": {"tags": ["gguf"], "pipeline_tag": "text-to-image"},
    }
    hub.models = dict.fromkeys(hub.listings, llama)
    gguf, vision = engine.guide.search("tiny")
    assert (gguf.model, gguf.parameters, vision.model) == ("a/tiny-gguf", 5000, "a/tiny-vision")
    assert gguf.option.target.device == "llamacpp", "it is offered even before llama.cpp is installed"
