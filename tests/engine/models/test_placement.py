import platform
import subprocess
import sys

import pytest

from tests.support import ROOT, tiny
from tokenpace import Engine, InputError, ModelError, Target
from tokenpace.engine.backends.openvino.kernel import build
from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.devices import Device
from tokenpace.engine.models.placement import choose, list_options

SEVEN_B = Source("m", "r", True, {"model.safetensors": None}, {"model_type": "llama"}, 7 * 10**9)
CPUS = [
    Device("openvino", "", None, {"bf16": "no bf16"}),
    Device("cpu", "", None, {"int8": "no int8", "int4": "no int4"}),
]


def place(text, gpu_gb=None, memory_gb=64):
    gpu = Device("cuda:0", "", memory_bytes=gpu_gb * 10**9) if gpu_gb else Device("cuda", "", "no driver")
    options = list_options(SEVEN_B, [gpu, *CPUS], lambda device: device.memory_bytes or memory_gb * 10**9)
    return str(choose(Target.parse(text), options).target)


@pytest.mark.parametrize(
    ("text", "machine", "chosen"),
    [
        ("m", {"gpu_gb": 24}, "m@cuda:0/bf16"),
        ("m", {"gpu_gb": 12}, "m@cuda:0/int4"),
        ("m", {"gpu_gb": 2}, "m@openvino/int8"),
        ("m", {}, "m@openvino/int8"),
        ("m", {"memory_gb": 16}, "m@openvino/int4"),
        ("m@cpu", {}, "m@cpu/fp32"),
        ("m@auto/bf16", {}, "m@cpu/bf16"),
        ("m@cuda/fp16", {"gpu_gb": 24}, "m@cuda:0/fp16"),
    ],
)
def test_auto(monkeypatch, text, machine, chosen):
    monkeypatch.setenv("TOKENPACE_KERNELS", "0")
    assert place(text, **machine) == chosen


def test_auto_counts_on_the_kernel_holding_weights_once(monkeypatch):
    monkeypatch.setattr(build, "current_build", lambda: build.Build("tokenpace-avx2-0", (4, 8)))
    assert [place("m", memory_gb=size) for size in (16, 8)] == ["m@openvino/int8", "m@openvino/int4"]


@pytest.mark.parametrize(
    ("text", "machine", "error", "message"),
    [
        ("m@cuda", {}, ModelError, "no driver"),
        ("m@cuda:0", {}, ModelError, "no driver"),
        ("m@cuda:3", {"gpu_gb": 24}, ModelError, "no such unit"),
        ("m@cpu/int8", {}, InputError, "no int8"),
        ("m@cuda/fp32", {"gpu_gb": 24}, ModelError, r"about 30.80 GB.*budget is 24.00 GB"),
    ],
)
def test_an_explicit_choice_is_never_replaced(text, machine, error, message):
    with pytest.raises(error, match=message):
        place(text, **machine)


def test_the_model_used_longest_ago_makes_room(llama, tmp_path):
    a, b, c = (f"{folder}@cpu/fp32" for folder in (llama, *(tiny.save_model(tmp_path / name) for name in "bc")))
    with Engine() as engine:
        size = engine.models.check(str(llama)).choose("cpu", "fp32").memory_bytes
    with Engine(memory_budget=int(2.5 * size)) as engine:
        for target in (a, b, a, c):
            list(engine.models.load(target))
        assert [str(resident.target) for resident in engine.models.loaded()] == [a, c]
        assert engine.models.unload(str(llama)) == [Target.parse(a)]


LOAD_AND_UNLOAD = """
import sys, psutil
from tokenpace import Engine, Request, Settings

with Engine() as engine:
    for _ in range(8):
        engine.generate(Request(target=sys.argv[1], prompt="Hi", settings=Settings(max_tokens=2)))
        loaded = psutil.Process().memory_info().rss
        engine.models.unload()
        print(loaded, psutil.Process().memory_info().rss)
"""


@pytest.mark.parametrize("device", ["cpu/fp32", "openvino/fp32"])
@pytest.mark.slow
def test_memory_returns_after_many_loads(engine, tmp_path, device):
    """It measures a process of its own, since this one's memory depends on the tests that came before."""
    folder = tiny.save_model(tmp_path / "wide", intermediate_size=50_000)
    weights, target = (folder / "model.safetensors").stat().st_size, f"{folder}@{device}"
    list(engine.models.convert(target))
    printed = subprocess.check_output([sys.executable, "-c", LOAD_AND_UNLOAD, target], text=True, cwd=ROOT)
    (_, first), *_, (loaded, last) = (map(int, line.split()) for line in printed.splitlines())
    assert loaded - last > 0.4 * weights, "unloading freed too little"
    assert (last - first) / 7 < 0.1 * weights, "each load left more behind than OpenVINO's few compiled kernels"


THREADS_THAT_ALLOCATE = """
import threading
from concurrent.futures import ThreadPoolExecutor
from tokenpace import Engine
from tokenpace.engine.core.machine import process_memory, release_freed_memory

def allocate(together):
    together.wait()
    for _ in range(2):  # Having freed one large block, glibc takes the next from the thread's heap.
        b"x" * 20_000_000

with Engine(), ThreadPoolExecutor(6) as threads:
    before = process_memory()
    list(threads.map(allocate, [threading.Barrier(6)] * 6))
    release_freed_memory()
    print(process_memory() - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc keeps a heap for each thread")
@pytest.mark.slow
def test_memory_that_other_threads_freed_returns_too(monkeypatch):
    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)
    assert int(subprocess.check_output([sys.executable, "-c", THREADS_THAT_ALLOCATE], cwd=ROOT)) < 10_000_000
