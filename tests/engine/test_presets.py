import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import tiny
from tokenpace import InputError, Request, Settings
from tokenpace.engine.presets import Presets, PresetStore, SamplingPreset, TemplatePreset


def test_built_in_presets(engine):
    presets = engine.presets.load()
    assert presets.problems == []
    assert presets.settings("focused") == Settings(temperature=1, top_k=5, top_p=0.85, min_p=0, repetition_penalty=1.2)
    assert presets.settings("model-default") == Settings()
    assert presets.model("Intel/neural-chat-7b-v3").template == "neural-chat"
    assert {preset.template for preset in presets.models.values()} - {None} == set(presets.templates)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_users_file_extends_and_overrides(tmp_path, encoding):
    text = '[sampling.greedy]\r\ntop_k = 3\r\n[models.mine]\r\nmodel = "a/b"\r\ndescription = "café"\r\n'
    (tmp_path / "mine.TOML").write_bytes(text.encode(encoding))
    presets = PresetStore(tmp_path).load()
    assert (presets.settings("greedy").top_k, presets.model("mine").description) == (3, "café")


def test_one_bad_entry_costs_no_other(tmp_path):
    (tmp_path / "a.toml").write_text(
        "[sampling.bad]\ntop_p = 2\n[sampling.good]\ntop_p = 0.5\n[models.v1.5]\nmodel = 'x'"
    )
    (tmp_path / "b.toml").write_text("\n[oops")
    presets = PresetStore(tmp_path).load()
    assert presets.settings("good").top_p == 0.5
    for problem, expected in zip(presets.problems, ("top_p", "needs quotes", "b.toml"), strict=True):
        assert expected in problem
    with pytest.raises(InputError, match="top_p"):
        presets.settings("bad")


@pytest.mark.slow
@given(name=st.from_regex(r"\w[\w.+-]{0,12}", fullmatch=True), stop=st.text(min_size=1, max_size=20))
def test_what_is_saved_comes_back(tmp_path_factory, name, stop):
    store, preset = PresetStore(tmp_path_factory.mktemp("presets")), SamplingPreset(temperature=0, stop=[stop])
    store.save(name, preset, replace=True)
    assert store.load().sampling[name] == preset


def test_saving_refuses_bad_and_taken_names(engine):
    for name in ("", "../up", "a/b", "zephyr"):
        with pytest.raises(InputError):
            engine.presets.save(name, TemplatePreset(jinja="{{ 1 }}"))
    assert not engine.presets.folder.exists()


PIECES = [
    "[models.a]",
    "[[models]]",
    "[templates.b]",
    "[sampling.c]",
    "[sampling]",
    "models = 1",
    "model = 2",
    "self = 1",
    "jinja = '{% for'",
    "stop = 3",
    "stop_tokens = [[], 'x']",
    "top_p = nan",
    "seed = 1979-05-27",
    "x = {y = 1}",
]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=8), max_size=5).map("\n".join))
def test_any_file_gives_presets_or_problems(text):
    presets = Presets()
    presets.add(text, "mine.toml")
    assert all("mine.toml" in problem for problem in presets.problems)


def test_a_presets_template_serves_a_model_that_has_none(engine, script, tmp_path):
    folder = tiny.save_model(tmp_path / "base", template=None)
    engine.presets.folder.mkdir(parents=True)
    (engine.presets.folder / "mine.toml").write_text(f"[models.mine]\nmodel = '{folder}'\ntemplate = 'neural-chat'")
    script.reply = "Hello\n### User:\nmore"
    run = engine.generate(Request(target="mine@cpu", prompt="Hi"))
    assert (run.prompt, run.text) == ("<s>### User:\nHi\n### Assistant:\n", "Hello")


def test_a_schema_and_biases_are_saved(tmp_path):
    schema = {"type": "object", "properties": {"z": {"enum": [None, 1]}, "a": {"type": "string"}}}
    store, preset = PresetStore(tmp_path), SamplingPreset(json_schema=schema, logit_bias={7: -1})
    store.save("mine", preset)
    assert store.load().sampling["mine"] == preset
    assert list(store.load().settings("mine").json_schema["properties"]) == ["z", "a"]


def test_a_workload_extends_an_earlier_one(tmp_path):
    (tmp_path / "mine.toml").write_text(
        "[workloads.short]\nextends = 'chat'\nprompt = 'Hi'\n[workloads.lost]\nextends = 'x'\n[workloads.empty]"
    )
    presets = PresetStore(tmp_path).load()
    short = presets.workload("short")
    assert (short.prompt, short.messages, short.ignore_eos) == ("Hi", (), True)
    assert presets.workload("extract-json").prompt == presets.workload("extract").prompt
    assert ["extends 'x'" in presets.problems[0], "prompt or messages" in presets.problems[1]] == [True, True]
