"""Converts a model's weights to a GGUF file, which is written in f16 and then quantised by llama.cpp."""

import ctypes
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tokenpace.engine.backends.files import RECIPE_FILE
from tokenpace.engine.backends.llamacpp.architectures import Architecture
from tokenpace.engine.backends.llamacpp.header import read_header
from tokenpace.engine.backends.llamacpp.library import import_part, library, take_error
from tokenpace.engine.backends.llamacpp.precisions import F16
from tokenpace.engine.backends.llamacpp.sources import CONVERTED_FILE
from tokenpace.engine.backends.llamacpp.vocabulary import add_tokenizer
from tokenpace.engine.backends.memory import weight_bytes
from tokenpace.engine.backends.provider import ConversionJob
from tokenpace.engine.core.files import read_json
from tokenpace.engine.text.tokenizer import CONFIG, PIPELINE, Tokenizer, has_tokenizer, load_tokenizer, save_tokenizer

Report = Callable[..., None]


def convert(job: ConversionJob) -> Path:
    full = job.stored(F16)
    written = {job.precision} if full else {job.precision, F16}
    job.check_disk(sum(weight_bytes(job.source, precision) or 0 for precision in written))
    if full is None:
        full = job.workspace / "full"
        names, trusted = job.source.weight_files, job.trust_remote_code
        job.run(write_f16, source=str(job.weights), weights=names, output=str(full), trust_remote_code=trusted)
    built = full
    if job.precision != F16:
        built = job.workspace / "quantised"
        job.run(quantise, source=str(full), output=str(built), file_type=job.recipe["file_type"])
    recipe = {"type": job.precision.name, "tensor_types": read_header(built / CONVERTED_FILE).type_shares()}
    (built / RECIPE_FILE).write_text(json.dumps(recipe))
    return built


def write_f16(report: Report, source: str, weights: list[str], output: str, trust_remote_code: bool) -> None:
    report("starting the writer")
    from transformers import AutoConfig

    gguf, folder, built = import_part("gguf"), Path(source), Path(output)
    built.mkdir()
    architecture = Architecture(AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=False))
    tokenizer = load_tokenizer(folder, trust_remote_code) if has_tokenizer(folder) else None
    _keep_small_files(folder, built, tokenizer)
    writer = gguf.GGUFWriter(built / CONVERTED_FILE, architecture.name)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    architecture.describe(writer)
    ends: Any = (read_json(folder / "generation_config.json") or read_json(folder / "config.json")).get("eos_token_id")
    add_tokenizer(writer, tokenizer, architecture.config.vocab_size, ends if isinstance(ends, list) else [ends])

    def tensors() -> Iterator[tuple[str, Any]]:
        return _renamed(gguf, architecture, [folder / name for name in weights])

    # The header lists every tensor, so they are gone through twice, and memory holds one at a time.
    count = 0
    for name, tensor in tensors():
        dtype = _dtype(name, tensor)
        writer.add_tensor_info(name, tensor.shape, dtype, tensor.numel() * dtype.itemsize)
        count += 1
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for done, (name, tensor) in enumerate(tensors()):
        report("writing the weights", done / count)
        writer.write_tensor_data(tensor.float().contiguous().numpy().astype(_dtype(name, tensor), copy=False))
    writer.close()


def _dtype(name: str, tensor: Any) -> Any:
    import numpy as np

    return np.dtype(np.float16 if tensor.ndim == 2 and not name.startswith("position_embd") else np.float32)


def _renamed(gguf: Any, architecture: Architecture, files: list[Path]) -> Iterator[tuple[str, Any]]:
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.name)
    names = gguf.get_tensor_name_map(kind, architecture.config.num_hidden_layers)
    needed = {"token_embd.weight", *([] if architecture.config.tie_word_embeddings else ["output.weight"])}
    for name, tensor in (pair for file in files for pair in _read_tensors(file)):
        if architecture.is_needed(name):
            if not (renamed := names.get_name(name, try_suffixes=(".weight", ".bias"))):
                raise ValueError(f"llama.cpp has no place for its tensor {name}")
            needed.discard(renamed)
            yield renamed, architecture.arrange(name, tensor)
    if needed:  # llama.cpp would take the embeddings for a missing output layer
        raise ValueError(f"its weights lack {min(needed)}")
    yield from architecture.extra_tensors()


def _read_tensors(file: Path) -> Iterator[tuple[str, Any]]:
    import zipfile

    import torch
    from safetensors import safe_open

    if file.suffix == ".bin":
        yield from torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file)).items()
        return
    with safe_open(file, "pt") as tensors:
        yield from ((name, tensors.get_tensor(name)) for name in tensors.offset_keys())


def _keep_small_files(source: Path, built: Path, tokenizer: Tokenizer | None) -> None:
    """Copies the model's configs and its own tokenizer beside the file, so that every runtime gets the same ids."""
    for name in ("config.json", "generation_config.json"):
        if (source / name).is_file():
            shutil.copyfile(source / name, built / name)
    if (source / PIPELINE).is_file():
        save_tokenizer(source, built)
    elif tokenizer and (described := tokenizer.as_json()):  # transformers has made it from older files
        (built / PIPELINE).write_text(described, encoding="utf-8")
        (built / CONFIG).write_text(json.dumps({**tokenizer.named_tokens, "chat_template": tokenizer.chat_template}))
        save_tokenizer(built, built)


def quantise(report: Report, source: str, output: str, file_type: int) -> None:
    report("quantising the weights")
    llama = library()
    shutil.copytree(source, output, ignore=shutil.ignore_patterns(CONVERTED_FILE), copy_function=shutil.copyfile)
    parameters = llama.llama_model_quantize_default_params()
    parameters.ftype = file_type
    parameters.max_buf_size = 2**28
    full, small = (bytes(Path(folder, CONVERTED_FILE)) for folder in (source, output))
    if llama.llama_model_quantize(full, small, ctypes.byref(parameters)):
        raise RuntimeError(take_error())
