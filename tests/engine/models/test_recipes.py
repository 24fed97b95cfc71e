"""Recipe presets, and `auto` going by a measurement."""

import shutil

import pytest

from tokenpace import Engine, InputError, Request, Settings, Target
from tokenpace.engine.backends.source import Source
from tokenpace.engine.models.store import Conversion

SMALL = Source("m", "r", True, {"model.safetensors": None}, {}, 10**8)
CALIBRATED = {"calibration": "calibration", "scale_estimation": True}
INT4 = {"mode": "int4_asym", "group_size": 64, "ratio": 0.8, "awq": True}


def add_preset(engine, text):
    engine.presets.folder.mkdir(parents=True, exist_ok=True)
    (engine.presets.folder / "mine.toml").write_text(text)


def recipe(engine, name):
    return engine.router.local.placer.library.preparation_of(SMALL, Target("m", "openvino", name)).recipe


def reply(engine, target, **fields):
    return engine.generate(Request(target=str(target), prompt="Hi", settings=Settings(max_tokens=2), **fields))


def test_int8_and_int4_keep_their_recipes_and_their_folders(engine):
    assert (recipe(engine, "int8"), recipe(engine, "int4")) == ({"mode": "int8_asym"}, INT4 | CALIBRATED)
    smol = ("HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac")
    assert Conversion(*smol, "int4", recipe(engine, "int4")).folder_name == "SmolLM2-135M-Instruct-int4-575da005246a"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("symmetric = true", INT4 | CALIBRATED | {"mode": "int4_sym"}),
        ("group_size = 0", INT4 | CALIBRATED | {"group_size": -1}),
        ("int8_share = 0.3", INT4 | CALIBRATED | {"ratio": 0.7}),
        ("awq = false\nall_layers = true", INT4 | CALIBRATED | {"awq": False, "all_layers": True}),
        ("calibration = false", INT4),
    ],
)
def test_each_field_takes_effect(engine, line, expected):
    add_preset(engine, f"[recipes.int4-mine]\n{line}")
    assert recipe(engine, "int4-mine") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[recipes.mine]", "as in int4-mine"),
        ("[recipes.int8-mine]\ngroup_size = 32", "only to int4"),
        ("[recipes.int4-mine]\ngroup_size = 48", "group_size"),
    ],
)
def test_a_bad_recipe_is_named_with_its_reason(engine, llama, text, message):
    add_preset(engine, text)
    with pytest.raises(InputError, match=f"There is no recipe 'int4-mine'. Choose from int8-sym, int4-sym.*{message}"):
        reply(engine, f"{llama}@openvino/int4-mine")
    with pytest.raises(InputError, match="Unknown precision"):
        Target.parse("m@cpu/int4-sym")


def test_a_recipe_is_converted_run_and_measured_as_named(engine, llama, converted):
    shutil.copytree(converted("fp16"), engine.home / "models" / converted("fp16").name)
    run = reply(engine, f"{llama}@auto/int4-sym")
    assert (run.target, run.runtime.details["recipe"]["mode"]) == (f"{llama}@openvino/int4-sym", "int4_sym")
    assert run.runtime.details["weight_shares"].get("int8", 0) == 0
    placer = engine.router.local.placer
    placer.recommend(placer.library.find(str(llama)), Target.parse(run.target), None, "It was fastest.")
    assert reply(engine, llama).target == run.target
    add_preset(engine, "[recipes.int4-sym]\nsymmetric = true")  # no longer what was measured
    assert engine.models.check(str(llama)).choose().reason is None
    (engine.presets.folder / "mine.toml").unlink()
    engine.models.remove(*engine.models.stored(run.target))
    assert engine.models.check(str(llama)).choose().reason is None


def test_auto_follows_a_measurement_of_this_machine_and_says_why(engine, llama, monkeypatch):
    placer, measured = engine.router.local.placer, Target(str(llama), "cpu", "bf16")
    source, usual = placer.library.find(str(llama)), engine.models.check(str(llama)).choose().target
    placer.recommend(source, measured, 1, "It was fastest.")
    with Engine() as later:
        run = reply(later, llama)
        assert (run.target, run.runtime.threads, run.chosen_because) == (str(measured), 1, "It was fastest.")
        assert reply(later, llama, threads=2).runtime.threads == 2
        assert reply(later, measured).chosen_because is None
        assert reply(later, f"{llama}@cpu").target == f"{llama}@cpu/fp32"
    with monkeypatch.context() as patch:
        patch.setenv("TOKENPACE_MACHINE", "another")
        assert engine.models.check(str(llama)).choose().target == usual
    (record,) = (engine.home / "auto").iterdir()
    record.write_text("{")
    assert engine.models.check(str(llama)).choose().target == usual
