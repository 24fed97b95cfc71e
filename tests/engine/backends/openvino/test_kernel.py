"""The kernel's arithmetic, for each instruction set, and the graphs that it takes or leaves."""

import os
import subprocess
import sys

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import pytest

from tests.support import ROOT
from tests.support import kernel as cases
from tokenpace.engine.backends.openvino.kernel import build
from tokenpace.engine.backends.openvino.kernel.packing import Kernel

pytestmark = pytest.mark.slow


def compile_kernel(output, instructions, *options, sources=("product.cpp",)):
    command = build.compile_command(build.find_compiler(), instructions, output, *sources)
    compiled = subprocess.run([*command, "-O1", *map(str, options)], capture_output=True, text=True)
    assert (compiled.returncode, compiled.stderr) == (0, "")
    return output


def test_it_builds_without_a_warning(library):
    assert library.with_name("compiler.log").read_text() == ""


@pytest.mark.parametrize("holds", [*cases.PROPERTIES, cases.runs_a_whole_block_as_one_node])
def test_a_property(library, holds):
    holds(cases.ExactlyAllocated(library))


@pytest.mark.parametrize(("instructions", "bits"), [("avx-vnni", 256), ("avx512-vnni", 512)])
def test_a_vnni_path_compiles_and_has_the_properties_under_emulation(library, tmp_path, instructions, bits):
    compile_kernel(tmp_path / "real.so", instructions)
    emulation = ("-include", ROOT / "tests/support/emulated_vnni.h", f"-DEMULATED_BITS={bits}", "-w", "-Wno-psabi")
    kernel = cases.ExactlyAllocated(compile_kernel(tmp_path / "emulated.so", "avx2", *emulation))
    assert kernel._lanes == bits // 32
    for holds in cases.PROPERTIES:
        holds(kernel)


def test_the_properties_hold_under_address_sanitizer(library, tmp_path):
    ask = [[*build.find_compiler(), f"-print-file-name={name}"] for name in ("libasan.so", "libstdc++.so")]
    preloaded = [subprocess.check_output(command, text=True).strip() for command in ask]
    if not all(map(os.path.isabs, preloaded)):
        pytest.skip("the compiler has no AddressSanitizer")
    sources = ("product.cpp", "operation.cpp")
    sanitized = compile_kernel(tmp_path / "asan.so", build.instruction_set(), "-fsanitize=address", sources=sources)
    variables = os.environ | {"LD_PRELOAD": " ".join(preloaded), "ASAN_OPTIONS": "detect_leaks=0"}
    variables["TBB_ENABLE_SANITIZERS"] = "1"
    command = [sys.executable, "-m", "tests.support.kernel", sanitized]
    checked = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stderr[-3000:]


@pytest.mark.parametrize("transposed", [True, False])
@pytest.mark.parametrize(
    ("kind", "group", "zero_points"),
    [
        ("u8", None, "each"),
        ("i8", None, None),
        ("u8", 32, "each"),
        ("u4", 128, "each"),
        ("u4", None, "each"),
        ("u4", 16, "one"),
        ("i4", 64, None),
    ],
)
def test_every_way_of_storing_integers_is_taken(library, kind, group, zero_points, transposed):
    source = ops.parameter([-1, 1, 256], np.float32)
    model = ov.Model([cases.product_node(source, 35, kind, group, zero_points, transposed)], [source])
    assert cases.compare_with_openvino(Kernel(library), model, 3) == ["IntegerProducts"]


@pytest.mark.parametrize(("inputs", "kind", "group"), [(100, "u8", None), (64, "u4", 8)])
def test_what_it_cannot_take_stays_with_openvino(library, inputs, kind, group):
    source = ops.parameter([-1, 1, inputs], np.float32)
    model = ov.Model([cases.product_node(cases.product_node(source, 32, kind, group), 20)], [source])
    kinds = cases.compare_with_openvino(Kernel(library), model, 3)
    assert (kinds.count("MatMul"), kinds.count("IntegerProducts")) == (1, 1)


def test_parallel_branches_and_a_bias_keep_their_meaning(library):
    source = ops.parameter([-1, 1, 32], np.float32)
    inner = [cases.product_node(cases.norm_node(source) if n else source, 48, seed=n) for n in range(2)]
    summed = ops.add(*(cases.product_node(ops.tanh(node), 32, seed=5 + n) for n, node in enumerate(inner)))
    biased = ops.add(cases.product_node(summed, 16), np.ones((1, 1, 16), np.float32))
    many = [cases.product_node(biased, 16, seed=n) for n in range(4)]
    kinds = cases.compare_with_openvino(Kernel(library), ov.Model(many, [source]), 6)
    assert (kinds.count("MatMul"), kinds.count("Add")) == (0, 1)
