"""Describes llama.cpp's device and precisions. It runs GGUF files, or converts a model to one once."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenpace.engine.backends.llamacpp import conversion, install, sources
from tokenpace.engine.backends.llamacpp.header import is_gguf, parts_of
from tokenpace.engine.backends.llamacpp.library import PACKAGE, VERSION, is_installed, library, part_folder
from tokenpace.engine.backends.llamacpp.precisions import F16, PRECISIONS, PREFERRED, WRITTEN
from tokenpace.engine.backends.processor import slow_build_notices
from tokenpace.engine.backends.provider import (
    ConversionJob,
    Effort,
    Fetch,
    ModelFiles,
    Preparation,
    Provider,
    ReadyModel,
)
from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.devices import Device, DeviceTraits
from tokenpace.engine.core.machine import cpu_name
from tokenpace.engine.core.precision import Precision
from tokenpace.engine.core.stream import Job

if TYPE_CHECKING:
    from tokenpace.engine.backends.base import Backend
    from tokenpace.engine.text.tokenizer import Tokenizer

# Rough times, in seconds per billion parameters.
_WRITE_S, _QUANTISE_S = 25.0, 30.0
_PREFILL_TOKEN_S, _DECODE_TOKEN_S_PER_BYTE = 0.012, 0.075


class LlamaCppProvider(Provider):
    name, label = "llamacpp", "llama.cpp"
    precisions = PRECISIONS
    converts = True
    export_patterns = (sources.PATTERN,)

    def traits(self, device: str) -> DeviceTraits | None:
        traits, advised = super().traits(device), ("q8_0", "q4_k_m", "iq4_nl", "q4_0")
        # `auto` tries llama.cpp last, unless the advisor has measured it to be better.
        return traits and replace(traits, preferred=PREFERRED, auto_rank=90, advised=advised)

    def find_devices(self) -> list[Device]:
        return [Device(self.name, f"{self.label} on {cpu_name()}, or a GPU that its build can use")]

    def installation(self) -> str | None:
        return None if is_installed() else install.describe()

    def install(self, job: Job) -> None:
        install.install(job)

    def problems(self) -> list[str]:
        if not is_installed():
            return []
        if (features := install.features_of(part_folder())) is None:
            return ["llama.cpp is installed, but does not start. Run `tokenpace install llamacpp` to repair it."]
        return slow_build_notices(features)

    def find_source(self, name: str) -> Source | None:
        return sources.find(name)

    def stored_elsewhere(self) -> list[str]:
        return sources.stored_elsewhere()

    def describe_repository(self, files: Collection[str], info: Any) -> tuple[dict[str, Any], int | None] | None:
        return sources.describe_repository(info.id, files, info.gguf or {})

    def find_exports(self, files: Collection[str], fetch: Fetch) -> dict[str, str]:
        return sources.exports_by_name(files)

    def has_export(self, source: Source, precision: str) -> bool:
        """Says whether the model has a GGUF file in this precision. Other backends' exports are folders."""
        return precision in PREFERRED and source.exports.get(precision) in source.files

    def offered(self, source: Source, device: Device) -> list[Precision]:
        published = [precision for precision in self.precisions if self.has_export(source, precision.name)]
        written = WRITTEN if source.weight_files or not published else ()
        return [precision for precision in self.precisions if precision in published or precision in written]

    def why_not(self, source: Source, device: Device, precision: Precision) -> str | None:
        return conversion.why_not_writable(source.config)

    def weight_bytes(self, source: Source, precision: Precision) -> int | None:
        parts = parts_of(source.exports[precision.name]) if self.has_export(source, precision.name) else []
        return sum(source.files.get(part) or 0 for part in parts) or super().weight_bytes(source, precision)

    def effort(self, source: Source, device: str, precision: Precision) -> Effort:
        return Effort(
            _PREFILL_TOKEN_S,
            _DECODE_TOKEN_S_PER_BYTE * precision.bytes_per_parameter,
            _WRITE_S + (_QUANTISE_S if precision.quantised else 0),
            temporary_bytes=(self.weight_bytes(source, F16) or 0) if precision.quantised else 0,
        )

    def preparation(self, source: Source, precision: Precision) -> Preparation:
        if self.has_export(source, precision.name):
            parts = parts_of(source.exports[precision.name])
            return Preparation(parts, parts, holds_tokenizer=True)
        return Preparation(source.weight_files, [sources.CONVERTED_FILE], recipe=dict(precision.recipe))

    def convert(self, job: ConversionJob) -> Path:
        return conversion.convert(job)

    def read_tokenizer(self, file: Path) -> "Tokenizer | None":
        from tokenpace.engine.backends.llamacpp.model import try_out
        from tokenpace.engine.backends.llamacpp.tokenizer import GgufTokenizer

        if not is_gguf(file):
            return None
        try_out(file, "tokenizer")
        return GgufTokenizer(file)

    def import_library(self) -> None:
        library()

    def open(self, files: ModelFiles) -> "Backend":
        from tokenpace.engine.backends.llamacpp.model import open_backend

        return open_backend(files)

    def write_script(self, ready: ReadyModel, fallback_template: str | None) -> str:
        path = ready.files.folder / ready.files.weights[0]
        return (
            f"from llama_cpp import Llama  # pip install {PACKAGE}=={VERSION}\n\n"
            f"model = Llama({str(path)!r}, n_ctx=2048, n_gpu_layers=-1, flash_attn=True, verbose=False)\n"
            'messages = [{"role": "user", "content": "Why is the sky blue?"}]\n'
            "reply = model.create_chat_completion(messages, max_tokens=128, temperature=0)\n"
            'print(reply["choices"][0]["message"]["content"])\n'
        )
