"""GGUF files for tests, written with the optional part's own tools."""

import os
from pathlib import Path

import numpy as np
import pytest

from tests.support import tiny
from tokenpace.engine.backends.llamacpp import conversion
from tokenpace.engine.backends.llamacpp.library import import_part, is_installed
from tokenpace.engine.backends.llamacpp.sources import CONVERTED_FILE


def use_installed_part(monkeypatch):
    monkeypatch.setenv("TOKENPACE_PARTS", os.environ["TOKENPACE_TEST_PARTS"])
    if not is_installed():
        stop = pytest.fail if os.environ.get("TOKENPACE_TEST_LLAMACPP") == "required" else pytest.skip
        stop("llama.cpp is not installed: run `tokenpace install llamacpp`")


def save_model(folder, kind="llama", **overrides):
    """With heads and widths that llama.cpp's kernels and blocks take."""
    return tiny.save_model(folder, kind, **{"hidden_size": 128, "head_dim": 32, "intermediate_size": 256, **overrides})


def write(model, destination, file_type=None):
    """A model's folder as one file, in f16 or quantised."""
    full = destination.with_name(f".{destination.name}.full")
    weights = [path.name for path in Path(model).glob("*.safetensors")]
    destination.parent.mkdir(parents=True, exist_ok=True)
    conversion.write_f16(lambda *report: None, str(model), weights, str(full), False)
    if file_type is not None:
        conversion.quantise(lambda *report: None, str(full), f"{full}.small", file_type)
        full = Path(f"{full}.small")
    return (full / CONVERTED_FILE).rename(destination)


def rewrite(original, destination, changes=None, tensors_per_part=0):
    """A copy with other values, or in parts."""
    gguf = import_part("gguf")
    reader, changes = gguf.GGUFReader(original), dict(changes or {})
    architecture = changes.pop("general.architecture", reader.fields["general.architecture"].contents())
    writer = gguf.GGUFWriter(destination, architecture, split_max_tensors=tensors_per_part)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, changes.pop(name, field.contents()), field.types[0], *field.types[1:2])
    for name, value in changes.items():
        kinds = {int: gguf.GGUFValueType.UINT32, float: gguf.GGUFValueType.FLOAT32, str: gguf.GGUFValueType.STRING}
        writer.add_key_value(name, value, kinds[type(value)])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    return _finish(writer, destination)


def write_mamba(destination, width=32, state=16, rank=2, vocabulary=320):
    """One random layer whose state is recurrent, with no tokenizer."""
    writer, inner, chance = import_part("gguf").GGUFWriter(destination, "mamba"), 2 * width, np.random.default_rng(0)
    sizes = {"context_length": 1024, "embedding_length": width, "block_count": 1, "vocab_size": vocabulary}
    sizes |= {"feed_forward_length": 0, "attention.head_count": 0, "ssm.conv_kernel": 4, "ssm.inner_size": inner}
    for name, size in {**sizes, "ssm.state_size": state, "ssm.time_step_rank": rank}.items():
        writer.add_uint32(f"mamba.{name}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")
    shapes = {
        "token_embd.weight": (vocabulary, width),
        "output_norm.weight": (width,),
        "blk.0.attn_norm.weight": (width,),
        "blk.0.ssm_in.weight": (2 * inner, width),
        "blk.0.ssm_conv1d.weight": (inner, 4),
        "blk.0.ssm_conv1d.bias": (inner,),
        "blk.0.ssm_x.weight": (rank + 2 * state, inner),
        "blk.0.ssm_dt.weight": (inner, rank),
        "blk.0.ssm_dt.bias": (inner,),
        "blk.0.ssm_a": (inner, state),
        "blk.0.ssm_d": (inner,),
        "blk.0.ssm_out.weight": (width, inner),
    }
    for name, shape in shapes.items():
        values = chance.normal(0, 0.5, shape).astype(np.float32)
        writer.add_tensor(name, -abs(values) if name.endswith("ssm_a") else values)
    return _finish(writer, destination)


def _finish(writer, destination):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return destination
