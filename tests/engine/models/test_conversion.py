import dataclasses
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import run_command, run_with_optimum, start_command, tiny, wait_until
from tokenpace import Cancelled, Engine, ModelError, Progress, Request, Settings
from tokenpace.engine.backends.openvino.conversion import fitting_group_size
from tokenpace.engine.models.store import Conversion

pytestmark = [pytest.mark.cold_exporter, pytest.mark.slow]


@pytest.fixture
def seeded_engine(engine, converted):
    """With the fp16 export already there, so that only the compression runs."""
    shutil.copytree(converted("fp16"), engine.home / "models" / converted("fp16").name)
    return engine


def precisions(engine):
    return [stored.precision for stored in engine.models.stored()]


def stages(stream):
    return [event.stage for event in stream if isinstance(event, Progress)]


def test_of_two_conversions_one_runs_and_the_other_waits(seeded_engine, llama):
    with Engine() as other, ThreadPoolExecutor() as pool:
        streams = [engine.models.convert(f"{llama}@openvino/int8") for engine in (seeded_engine, other)]
        seen = sorted(sorted(set(found) - {"resolve"}) for found in pool.map(stages, streams))
    assert seen == [["convert"], ["wait"]]
    assert precisions(seeded_engine) == ["fp16", "int8"]
    assert "convert" not in stages(seeded_engine.models.convert(f"{llama}@openvino/int8"))


def test_cancel_ends_the_child_and_leaves_nothing(engine, llama):
    before = set(psutil.Process().children())
    stream = engine.models.convert(f"{llama}@openvino/fp16")
    next(event for event in stream if event.stage == "convert")
    (child,) = set(psutil.Process().children()) - before
    stream.cancel()
    with pytest.raises(Cancelled):
        list(stream)
    assert not child.is_running()
    assert [path.name for path in (engine.home / "models").iterdir() if path.is_dir()] == []


def test_after_a_kill_nothing_is_taken_for_a_model_and_a_retry_works(seeded_engine, llama):
    with start_command("models", "convert", f"{llama}@openvino/int8") as process:
        wait_until(lambda: list(seeded_engine.home.glob("models/.scratch/*/compressed/config.json")))
        (child,) = psutil.Process(process.pid).children()
        process.kill()
    wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    assert precisions(seeded_engine) == ["fp16"]
    list(seeded_engine.models.convert(f"{llama}@openvino/int8"))
    assert precisions(seeded_engine) == ["fp16", "int8"]
    assert not (seeded_engine.home / "models/.scratch").exists()


def test_a_write_that_fails_half_way_publishes_nothing(seeded_engine, llama):
    resource = pytest.importorskip("resource")
    result = run_command(
        "models", "convert", f"{llama}@openvino/int8",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
    )  # fmt: skip
    assert (result.returncode, "disk is full" in result.stderr) == (1, True), result.stderr
    assert precisions(seeded_engine) == ["fp16"]


def test_caps_stop_the_child(engine, llama, monkeypatch):
    monkeypatch.setenv("TOKENPACE_CONVERT_TIMEOUT", "0")
    with pytest.raises(ModelError, match="TOKENPACE_CONVERT_TIMEOUT"):
        list(engine.models.convert(f"{llama}@openvino/fp16"))
    monkeypatch.delenv("TOKENPACE_CONVERT_TIMEOUT")
    monkeypatch.setattr("tokenpace.engine.models.conversion.available_memory", lambda: 50 * 10**6)
    with pytest.raises(ModelError, match="more than the 45 MB"):
        list(engine.models.convert(f"{llama}@openvino/fp16"))


def test_a_damaged_or_outdated_conversion_is_not_used(seeded_engine, llama, tmp_path):
    (stored,) = seeded_engine.models.stored()
    conversion = Conversion(stored.model, stored.revision, "fp16", {})
    assert conversion.folder_name == stored.folder.name
    for change in ({"revision": "other"}, {"options": {"ratio": 0.8}}, {"model": f"other/{llama.name}"}):
        assert dataclasses.replace(conversion, **change).folder_name != stored.folder.name
    os.truncate(stored.folder / "openvino_model.bin", 1000)
    assert seeded_engine.models.stored() == []
    folder = tiny.save_model(tmp_path / "retrained")
    revision = seeded_engine.models.check(str(folder)).revision
    assert seeded_engine.models.check(str(tiny.save_model(folder, seed=1))).revision != revision


def test_auto_falls_back_to_pytorch_and_says_so(engine, tmp_path, caplog):
    caplog.set_level("INFO", "tokenpace")
    # The exporter lists this architecture, and fails on one without positions or a recurrent layer.
    unusual = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_heads": 4}
    folder = tiny.save_model(tmp_path / "unusual", "granitemoehybrid", position_embedding_type="nope", **unusual)
    request = Request(target=str(folder), prompt="Hi", settings=Settings(max_tokens=2))
    if engine.devices()[0].unavailable is None:
        pytest.skip("auto chooses the GPU here")
    run = engine.generate(request)
    assert run.target == f"{folder}@cpu/fp32"
    assert "could not be converted" in run.warnings[0]
    assert "in main_export" in caplog.text  # the child's traceback
    assert "convert" not in stages(engine.stream(request))


@pytest.mark.parametrize(("widths", "size"), [([2048, 8192], 128), ([576, 1536], 64), ([960, 2560], 64), ([100], -1)])
def test_group_sizes(widths, size):
    assert fitting_group_size(widths, 128) == size


def test_export_opens_in_optimum_and_remove_frees_the_disk(seeded_engine, llama, tmp_path):
    list(seeded_engine.models.export(f"{llama}@openvino/fp16", tmp_path / "out"))
    opened = "OVModelForCausalLM.from_pretrained('out', compile=False)"
    assert (
        run_with_optimum(f"from optimum.intel import OVModelForCausalLM; print({opened}.config.hidden_size)") == "96\n"
    )
    (stored,) = seeded_engine.models.stored()
    seeded_engine.models.remove(stored)
    assert not stored.folder.exists()
    assert (llama / "model.safetensors").exists()


def test_a_folders_revision_is_the_one_that_its_stored_conversions_name(engine, tmp_path):
    (folder := tmp_path / "model").mkdir()
    for name, text in {"pytorch_model.bin": "weights", "config.json": '{"model_type": "llama"}', "a.md": ""}.items():
        (folder / name).write_text(text)
        os.utime(folder / name, (1, 1))
    assert engine.models.check(str(folder)).revision == "ce79d78953522b10b3ac70c74c4a7a7250eb4a2f"
