"""Another package adds a backend through the entry point, with no edit to Tokenpace."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tests.engine.serving.remote.mock import Mock
from tests.support import ROOT, tiny
from tests.support.timing import no_memory_child
from tokenpace import AdviceRequest, Benchmark, Engine, InputError, Message, ModelError, Request, Settings, Target
from tokenpace.engine.backends.registry import plugins
from tokenpace.engine.doctor import diagnose

BIGRAM = (ROOT / "tests/support/bigram_plugin.py").read_text()
SHORT = Settings(temperature=0, max_tokens=6, ignore_eos=True)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays a distribution out as pip does, where this process and its children find it."""
    site = tmp_path / "site"

    def install(name, code, provider="BigramProvider"):
        (site / f"tp_{name}-1.0.dist-info").mkdir(parents=True)
        (site / f"tp_{name}-1.0.dist-info/METADATA").write_text(f"Metadata-Version: 2.1\nName: tp-{name}\nVersion: 1.0")
        entry = f"[tokenpace.backends]\n{name} = tp_{name}:{provider}\n"
        (site / f"tp_{name}-1.0.dist-info/entry_points.txt").write_text(entry)
        (site / f"tp_{name}.py").write_text(code)
        monkeypatch.syspath_prepend(site)
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(site), str(ROOT)]))
        sys.modules.pop(f"tp_{name}", None)
        plugins.cache_clear()

    yield install
    plugins.cache_clear()


def chat(engine, target):
    return engine.generate(Request(target=target, messages=[Message(role="user", content="Hi")], settings=SHORT))


@pytest.mark.slow
def test_it_chats_and_is_benchmarked_and_advised_on(install, engine, llama, monkeypatch):
    install("bigram", BIGRAM)
    no_memory_child(monkeypatch)
    run = chat(engine, f"{llama}@bigram")
    (stored,) = engine.models.stored()
    assert run.target == stored.name == f"{llama}@bigram/t8_0"
    table, last = np.load(stored.folder / "table.npy"), [run.prompt_token_ids[-1], *run.token_ids[:-1]]
    assert run.token_ids == table[last].argmax(axis=1).tolist()
    assert engine.models.check(str(llama)).choose().target.device != "bigram"

    report = engine.bench(Benchmark(targets=[run.target], prompts=["Hello"], settings=SHORT, repeats=1))
    assert [(result.target, result.error) for result in report.results] == [(run.target, None)]

    advice = engine.advise(AdviceRequest(models=[f"{llama}@bigram"], prompts=["Hello there"], repeats=3))
    assert {candidate.target for candidate in advice.candidates} == {run.target, f"{llama}@bigram/t2"}
    assert all(candidate.decode_tps and candidate.kl_mean for candidate in advice.candidates)


def test_its_names_and_reasons_are_its_own(install, engine, tmp_path):
    install("bigram", BIGRAM)
    assert str(Target.parse("m@Bigram/T8_0")) == "m@bigram/t8_0"
    assert Target.parse("m@auto/t2").precision_record.bits == 2
    for text, message in [("m@bigram/int8", "Use auto, t8_0, t2"), ("m@cpu/t2", "fp32"), ("m@x:1", "or bigram")]:
        with pytest.raises(InputError, match=message):
            Target.parse(text)
    with pytest.raises(InputError, match="only Llama's tensors"):
        chat(engine, f"{tiny.save_model(tmp_path / 'qwen', 'qwen2')}@bigram")


def test_an_endpoint_of_its_name_wins(install):
    install("bigram", BIGRAM)
    with Mock() as mock, Engine(endpoints={"bigram": mock.url}) as engine:
        run = engine.generate(Request(target="served@bigram", prompt="Hi"))
    assert (run.remote, run.target) == (True, "served@bigram")
    assert not Target.parse("served@bigram").remote


def test_what_it_stored_outlives_it(install, engine, llama, monkeypatch):
    install("bigram", BIGRAM)
    chat(engine, f"{llama}@bigram/t2")
    monkeypatch.setattr(sys, "path", sys.path[1:])
    plugins.cache_clear()
    with Engine() as later:
        assert [Target.recorded(one.target).precision for one in later.history.list()] == ["t2"]
        (stored,) = later.models.stored()
        later.models.remove(stored)
        assert later.models.stored() == []


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("import a_library_that_is_missing", "ModuleNotFoundError"),
        ("raise SystemExit('no licence')", "no licence"),
        ("BigramProvider = object", "not a subclass"),
        (BIGRAM.replace('"bigram", "Bigram"', '"other", "Other"'), "the entry point's"),
        (BIGRAM + "\n    def find_devices(self):\n        raise OSError('no driver')", "no driver"),
        (BIGRAM + "\n    def memory_needed(self, source, precision):\n        return 1 / 0", "ZeroDivisionError"),
    ],
    ids=["import", "exit", "type", "name", "devices", "estimate"],
)
def test_a_broken_one_loses_only_itself(install, engine, llama, code, reason):
    install("bigram", code)
    assert chat(engine, f"{llama}@cpu").completion_tokens == 6
    for target in ("bigram", "bigram/t2"):
        with pytest.raises(ModelError, match=reason):
            chat(engine, f"{llama}@{target}")
    if reason != "ZeroDivisionError":
        assert reason in str(diagnose(engine))


@pytest.mark.slow
def test_reading_a_target_imports_no_runtime_and_a_plugin_only_for_its_own_device(install):
    install("bigram", BIGRAM)
    code = """
import sys
from tokenpace.engine.core.target import Target
for text in ("m", "m@openvino/int8", "m@cuda:1", "m@bigram/t2"):
    str(Target.parse(text))
    print(*{"torch", "openvino", "transformers", "tp_bigram"} & set(sys.modules), end=";")
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == ";;;tp_bigram;"
