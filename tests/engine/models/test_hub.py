"""Through the command, since huggingface_hub reads its address and cache folder once, on import."""

import json
import shutil

import pytest

from tests.support import run_command
from tests.support.hub import Hub


@pytest.fixture
def hub():
    hub = Hub()
    yield hub
    hub.stop()


@pytest.fixture
def command(hub, tmp_path):
    env = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_CACHE": str(tmp_path / "hf/hub"),
        "HF_TOKEN": "",
    }
    return lambda *arguments, **more: run_command(*arguments, env=env | more)


def test_each_refusal_has_its_own_message(hub, command, llama):
    hub.models["org/gated"] = llama
    hub.gated.add("org/gated")
    cases = [("org/nothing", 2, "no such model"), ("org/gated", 1, "is gated"), ("not an id", 2, "OWNER/NAME")]
    for name, status, message in cases:
        result = command("generate", "Hi", "-m", name)
        assert (result.returncode, message in result.stderr) == (status, True), result.stderr
    assert "cannot be reached" in command("generate", "Hi", "-m", "org/gated", HF_HUB_OFFLINE="1").stderr
    hub.stop()
    assert "cannot be reached" in command("generate", "Hi", "-m", "org/gated").stderr


def test_fit_is_known_before_the_weights_are_downloaded(hub, command, llama):
    hub.models["org/tiny"] = llama
    report = json.loads(command("models", "check", "org/tiny", "--json", "--memory-budget", "1500kB").stdout)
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
    arguments = ("generate", "Hi", "-m", "org/export", "--max-tokens", "4", "--json")
    online = json.loads(command(*arguments).stdout)
    assert (online["target"], online["revision"]) == ("org/export@openvino/int8", hub.revision)
    assert not [path for path in hub.requests if path.endswith(("FP16/openvino_model.bin", ".safetensors"))]
    hub.requests.clear()
    assert json.loads(command(*arguments).stdout)["token_ids"] == online["token_ids"]
    assert hub.requests == []
    assert [model["name"] for model in json.loads(command("models", "list", "--json").stdout)] == ["org/export"]
    one = json.loads(command("models", "convert", "org/export/FP16", "--json").stdout)
    assert (one["target"], hub.requests[-1].endswith("FP16/openvino_model.bin")) == (
        "org/export/FP16@openvino/fp16",
        True,
    )
    assert command("models", "remove", "org/export", "--download").returncode == 0
    assert json.loads(command("models", "list", "--json").stdout) == []


def test_a_newer_revision_is_taken_when_asked_for(hub, command, llama):
    hub.models["org/tiny"] = llama

    def revision(*flags):
        return json.loads(command("models", "convert", "org/tiny@cpu", "--json", *flags).stdout)["revision"]

    assert revision() == "a" * 40
    hub.revision = "b" * 40
    assert revision() == "a" * 40
    assert revision("--update") == "b" * 40
