"""What `models check` offers runs, and what cannot run is refused from its config."""

import json
import shutil

import pytest

from tests.support import tiny
from tokenpace import Engine, InputError, Request, Settings, TokenpaceError
from tokenpace.engine.core.child import ChildFailed
from tokenpace.engine.models import conversion


@pytest.fixture
def changed(llama, tmp_path):
    def changed(**fields):
        folder = shutil.copytree(llama, tmp_path / "changed")
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))
        return str(folder)

    return changed


def offered(check):
    return {
        f"{o.target.device}/{o.target.precision}"
        for o in check.options
        if not o.problem and o.target.device != "llamacpp"
    }


@pytest.mark.parametrize("method", ["awq", "gptq", "compressed-tensors"])
def test_a_quantised_checkpoint_that_no_library_reads_is_refused_by_name(engine, changed, method):
    with pytest.raises(InputError, match=rf"(?i)quantised with {method}.*the model that it was made from"):
        engine.models.check(changed(quantization_config={"quant_method": method, "bits": 4}))


def test_a_bitsandbytes_checkpoint_runs_only_as_what_it_is(engine, changed):
    folder = changed(quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    assert all(name.endswith("/int4") for name in offered(engine.models.check(folder)))
    with pytest.raises(TokenpaceError, match="int4 already"):
        engine.generate(Request(target=f"{folder}@cpu/fp32", prompt="Hi"))


def test_an_unknown_architecture_is_refused(engine, changed):
    with pytest.raises(InputError, match="does not know its architecture"):
        engine.models.check(changed(model_type="tomorrow"))


@pytest.mark.slow
def test_what_the_exporter_lacks_is_offered_on_pytorch_alone(engine, tmp_path):
    folder = tiny.save_model(tmp_path / "helium", "helium")
    assert {name.partition("/")[0] for name in offered(engine.models.check(str(folder)))} - {"cuda:0"} == {"cpu"}


@pytest.mark.slow
def test_auto_remembers_a_failed_export_in_the_next_process(llama, monkeypatch):
    def fail(*arguments):
        tries.append(arguments)
        raise ChildFailed("it broke")

    tries = []
    monkeypatch.setattr(conversion, "run_in_child", fail)
    for _ in range(2):
        with Engine() as engine:
            run = engine.generate(Request(target=str(llama), prompt="Hi", settings=Settings(max_tokens=1)))
        assert (run.runtime.backend, "could not be converted" in run.warnings[0]) == ("pytorch", True)
    assert len(tries) == 1
