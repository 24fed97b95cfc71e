"""When the kernel is built and used, what happens when it cannot be, and how a run tells."""

import shutil

import numpy as np
import psutil
import pytest

from tokenpace import Engine, Progress, Request, Settings, Target
from tokenpace.engine.backends.base import Feed
from tokenpace.engine.backends.openvino import model as opening
from tokenpace.engine.backends.openvino.graph import Graph
from tokenpace.engine.backends.openvino.kernel import build, packing, trial
from tokenpace.engine.backends.openvino.model import PlainOpenVINO
from tokenpace.engine.backends.provider import ModelFiles
from tokenpace.engine.core.stream import Job
from tokenpace.engine.doctor import diagnose
from tokenpace.engine.grid.gateway import Gateway
from tokenpace.engine.history.series import series_of

pytestmark = pytest.mark.slow


@pytest.fixture
def files(converted, tmp_path):
    def make(precision, kernel):
        target = Target("m", "openvino", precision)
        return ModelFiles(target, converted(precision), tmp_path / "compiled", False, kernel=kernel)

    return make


@pytest.fixture
def ask(converted):
    """Makes a request of the tiny model's int8 conversion, which any engine can open as an export."""
    target = f"{converted('int8')}@openvino/int8"
    return lambda **settings: Request(target=target, prompt="Hello", settings=Settings(max_tokens=6, **settings))


@pytest.fixture
def new_machine(ask, library, tmp_path, monkeypatch):
    """An empty cache, and a function that sets the compiler to a shell script."""
    monkeypatch.setenv("TOKENPACE_PARTS", str(tmp_path / "parts"))

    def use_compiler(script):
        (compiler := tmp_path / "compiler").write_text(f"#!/bin/sh\necho >> {tmp_path}/calls\n{script}\n")
        compiler.chmod(0o755)
        monkeypatch.setenv("CXX", str(compiler))

    return use_compiler


def copying(library):
    return f'for last; do :; done; cp {library} "$last"'


@pytest.mark.parametrize("open_backend", [opening.open_backend, lambda files: PlainOpenVINO(Graph(files))])
@pytest.mark.parametrize(("precision", "error"), [("int8", 0.02), ("int4", 0.1)])
def test_a_model_gives_openvinos_logits(files, kernel_name, open_backend, precision, error):
    ours, theirs = (open_backend(files(precision, kernel)) for kernel in (kernel_name, None))
    assert (ours.runtime.kernel, theirs.runtime.kernel, ours.warnings) == (kernel_name, "openvino", ())
    if theirs.runtime.compute != "fp32":
        error = 0.2  # OpenVINO itself rounds to bf16 on this processor.
    for feed in (Feed(1, 0, range(5, 45), 40), Feed(1, 40, [7])):
        expected = theirs.step([feed])
        assert np.linalg.norm(ours.step([feed]) - expected) < error * np.linalg.norm(expected)
    kinds = [node.get_rt_info()["layerType"].astype(str) for node in ours._compiled.get_runtime_model().get_ops()]
    assert "FullyConnected" not in kinds, "OpenVINO holds a second copy of some weights"


def test_the_stored_weights_leave_memory_once_they_are_packed(files, kernel_name):
    def resident_bytes():
        return sum(part.rss for part in psutil.Process().memory_maps() if part.path == str(weights))

    weights = files("int8", None).folder / "openvino_model.bin"
    before, graph = resident_bytes(), Graph(files("int8", kernel_name))
    assert graph._for_kernel.rewrite() == 15
    assert resident_bytes() - before < weights.stat().st_size / 2


def test_a_kernel_that_disagrees_at_load_is_not_used(files, kernel_name, monkeypatch):
    fill = packing._fill
    monkeypatch.setattr(packing, "_fill", lambda words, matrix: (fill(words, matrix), words[0, 0, 0, 1].fill(0)))
    backend = opening.open_backend(files("int8", kernel_name))
    assert (backend.runtime.kernel, backend.runtime.details["paged"]) == ("openvino", True)
    assert [notice.code for notice in backend.warnings] == ["kernel_failed"]


def test_runs_history_and_doctor_tell_the_two_apart(engine, ask, kernel_name, monkeypatch):
    ours, described = engine.generate(ask()), diagnose(engine)["kernels"]["openvino"]
    assert (ours.runtime.kernel, ours.versions["kernel"]) == (kernel_name, kernel_name)
    assert kernel_name in described
    assert kernel_name in ours.runtime.summary()
    monkeypatch.setenv("TOKENPACE_KERNELS", "0")
    theirs = engine.generate(ask())
    assert theirs.runtime.kernel == "openvino"
    assert "TOKENPACE_KERNELS" in diagnose(engine)["kernels"]["openvino"]
    assert series_of(ours).versions != series_of(theirs).versions


def test_a_measurement_is_cached_for_one_of_the_two(engine, ask, kernel_name, monkeypatch):
    gateway = Gateway(engine.home, engine.router, engine.models)
    resolved = gateway.resolve(ask().target)
    with_kernel = gateway.cache_key(resolved)
    monkeypatch.setenv("TOKENPACE_KERNELS", "0")
    assert gateway.cache_key(resolved) != with_kernel


def test_the_first_reply_does_not_wait_and_a_seeded_one_repeats(new_machine, library, kernel_name, ask, tmp_path):
    new_machine(f"while [ ! -e {tmp_path}/go ] && [ -e {tmp_path} ]; do sleep 0.05; done; {copying(library)}")
    with Engine() as engine:
        try:
            assert engine.generate(ask()).runtime.kernel == "openvino"
            seeded = engine.stream(ask(seed=1, temperature=2))
            assert any(isinstance(event, Progress) and "Compiling" in event.message for event in seeded)
        finally:
            (tmp_path / "go").touch()
        first, later = list(seeded)[-1].run, engine.generate(ask(seed=1, temperature=2))
        assert (first.runtime.kernel, first.token_ids) == (kernel_name, later.token_ids)
        assert engine.generate(ask()).runtime.kernel == kernel_name
    assert (tmp_path / "calls").read_text() == "\n", "the compiler ran more than once"

    shutil.copyfile(build.SOURCES / "product.h", build.build_folder() / "damaged")
    (build.build_folder() / "damaged").replace(build.build_folder() / build.LIBRARY)
    assert build.current_build() is build.PENDING, "a damaged library must be built again"


def test_without_a_compiler_the_model_runs_with_openvinos_products(new_machine, engine, ask, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    run = engine.generate(ask(seed=1))
    assert (run.runtime.kernel, run.error, run.warnings) == ("openvino", None, [])
    assert "no C++ compiler" in diagnose(engine)["kernels"]["openvino"]


def test_a_failed_build_is_remembered_until_the_compiler_changes(new_machine, tmp_path):
    new_machine("exit 1")
    assert "did not compile" in build.finished_build(Job()).why_not
    assert "did not compile" in build.finished_build(Job()).why_not
    assert (tmp_path / "calls").read_text() == "\n"
    new_machine(copying(build.SOURCES / "product.h"))
    assert "failed its check" in build.finished_build(Job()).why_not


def test_a_cache_that_cannot_be_written_only_costs_the_kernel(new_machine, tmp_path):
    (tmp_path / "parts").touch()
    assert "could not be built" in build.finished_build(Job()).why_not


def test_a_width_that_openvino_multiplies_faster_stays_with_it(library, monkeypatch):
    seconds = iter([1, 2] * 3 + [3, 2])  # ours and theirs, for int4 and int8, each with one row and with many
    monkeypatch.setattr(trial, "_ROUNDS", 1)
    monkeypatch.setattr(trial, "_seconds", lambda compiled, rows: next(seconds))
    assert trial.try_kernel(print, str(library)) == [4]
