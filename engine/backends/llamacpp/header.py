"""Reads a GGUF file's header without llama.cpp, which may not be installed and which aborts on a damaged file."""

import math
import os
import re
import struct
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from tokenpace.engine.core.errors import InputError

MAGIC = b"GGUF"
SPLIT = re.compile(r"-(\d{5})-of-(?!00000)(\d{5})\.gguf$")
_VERSIONS = (2, 3)
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LONGEST_TEXT, _MOST_ITEMS = 2**26, 2**22
_LONGEST_KEPT_ARRAY = 1024  # enough for per-layer sizes, while vocabularies are skipped
_TENSOR_TYPES = {
    **dict(enumerate(("f32", "f16", "q4_0", "q4_1"))),
    **dict(enumerate(("q5_0", "q5_1", "q8_0", "q8_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "q8_k"), 6)),
    **dict(enumerate(("iq2_xxs", "iq2_xs", "iq3_xxs", "iq1_s", "iq4_nl", "iq3_s", "iq2_s", "iq4_xs"), 16)),
    **{29: "iq1_m", 30: "bf16", 34: "tq1_0", 35: "tq2_0", 39: "mxfp4", 40: "nvfp4", 41: "q1_0", 42: "q2_0"},
}


@dataclass(frozen=True)
class GgufHeader:
    """Holds a GGUF file's metadata, and a summary of its tensors."""

    values: dict[str, Any]
    parameters_by_type: Counter[str]
    tensor_names: frozenset[str]

    @property
    def architecture(self) -> str:
        return str(self.values.get("general.architecture", ""))

    @property
    def parameters(self) -> int:
        return self.parameters_by_type.total()

    @property
    def is_ollama_only(self) -> bool:
        """Says whether Ollama's own converter wrote the file, in a layout that llama.cpp does not read."""
        architecture, names = self.architecture, self.tensor_names
        return (
            architecture in ("gptoss", "deepseekocr")
            or (architecture == "gemma3" and "gemma3.attention.layer_norm_rms_epsilon" not in self.values)
            or (architecture.startswith("lfm2") and "output_norm.weight" in names)
            or (architecture.startswith("qwen3") and any(name.endswith(".ssm_dt") for name in names))
            # llama.cpp keeps the encoders of pictures and sound in a file of their own.
            or ("token_embd.weight" in names and any(name.startswith(("v.", "mm.", "a.")) for name in names))
        )

    def size(self, key: str) -> int | None:
        """Returns a hyperparameter such as `block_count`. If it differs by layer, this is the largest value."""
        value = self.values.get(f"{self.architecture}.{key}")
        value = max(value, default=None) if isinstance(value, tuple) else value
        return value if isinstance(value, int) else None

    def type_shares(self) -> dict[str, float]:
        """Returns each tensor type's share of the parameters. One precision is a mix of several types."""
        shares = {name: round(count / self.parameters, 3) for name, count in self.parameters_by_type.most_common()}
        return {name: share for name, share in shares.items() if share}


def run_it_in_ollama(name: object, cause: str, model: str = "MODEL") -> InputError:
    return InputError(
        f"{name} is Ollama's own kind of file, which llama.cpp cannot run ({cause}). Run it in Ollama: start that, "
        f"look for it with `tokenpace servers` or under Models, and choose {model}@ollama.",
        "ollama_only",
        field="target",
    )


def damaged(path: Path, cause: str) -> InputError:
    if path.parent.name == "blobs" and path.name.startswith("sha256-"):  # Ollama checks what it downloads
        return run_it_in_ollama(path, cause)
    return InputError(f"{path} is damaged or cannot be run by llama.cpp ({cause}). Download or copy it again.")


def is_gguf(path: Path) -> bool:
    """Says whether a path may be a GGUF file. The files in Ollama's store have no suffix."""
    return path.suffix.lower() in (".gguf", "")


def parts_of(name: str) -> list[str]:
    """Returns the names of all the files of a split model, given one of them."""
    if not (split := SPLIT.search(name)):
        return [name]
    return [f"{name[: split.start()]}-{number:05}-of-{split[2]}.gguf" for number in range(1, int(split[2]) + 1)]


def read_header(path: Path) -> GgufHeader:
    """Reads the metadata of a model's first file, and the tensors of all its files."""
    parts = [path.with_name(name) for name in parts_of(path.name)]
    try:
        headers = [_read_part(part, part.stat().st_size, part.stat().st_mtime_ns) for part in parts]
    except OSError as error:
        advice = f"Put all {len(parts)} parts in one folder" if len(parts) > 1 else "Check the path"
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}. {advice}.") from None
    names = frozenset().union(*(header.tensor_names for header in headers))
    return GgufHeader(headers[0].values, sum((header.parameters_by_type for header in headers), Counter()), names)


@lru_cache(maxsize=64)
def _read_part(path: Path, size: int, modified_ns: int) -> GgufHeader:
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise InputError(f"{path} is not a GGUF file, or its start is damaged. Download or copy it again.")
        try:
            return _HeaderReader(file, size).header()
        except ValueError as error:
            raise InputError(f"{path} is damaged ({error}). Download or copy it again.") from None


class _HeaderReader:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size

    def header(self) -> GgufHeader:
        version, tensors, keys = self._unpack("IQQ")
        if version not in _VERSIONS:
            raise ValueError(f"its format has version {version}, not 2 or 3")
        values = {self._text(): self._value(*self._unpack("I")) for _ in range(self._checked(keys))}
        parameters: Counter[str] = Counter()
        names = set()
        for _ in range(self._checked(tensors)):
            names.add(self._text())
            (dimensions,) = self._unpack("I")
            if dimensions > 4:
                raise ValueError(f"a tensor has {dimensions} dimensions")
            *shape, kind, offset = self._unpack(f"{dimensions}QIQ")
            if offset > self._size:
                raise ValueError("it is cut short")
            parameters[_TENSOR_TYPES.get(kind, f"type {kind}")] += math.prod(shape)
        return GgufHeader(values, parameters, frozenset(names))

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._text()
        if kind != _ARRAY:
            return self._unpack(self._number(kind))[0]
        kind, length = self._unpack("IQ")
        if kind == _STRING:
            for _ in range(self._checked(length)):
                self._skip(*self._unpack("Q"))
        elif length <= _LONGEST_KEPT_ARRAY:
            return self._unpack(f"{length}{self._number(kind)}")
        else:
            self._skip(length * struct.calcsize(f"<{self._number(kind)}"))
        return None

    @staticmethod
    def _number(kind: int) -> str:
        if kind not in _NUMBERS:
            raise ValueError(f"a value has the unknown type {kind}")
        return _NUMBERS[kind]

    def _text(self) -> str:
        return self._file.read(self._checked(self._unpack("Q")[0], _LONGEST_TEXT)).decode(errors="replace")

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        layout = f"<{layout}"
        try:
            return struct.unpack(layout, self._file.read(struct.calcsize(layout)))
        except struct.error:
            raise ValueError("it is cut short") from None

    def _skip(self, length: int) -> None:
        self._file.seek(self._checked(length, self._size), os.SEEK_CUR)

    def _checked(self, length: int, limit: int = _MOST_ITEMS) -> int:
        """Returns a length read from the file, or raises ValueError if it exceeds the limit or the file's size."""
        if length > min(limit, self._size):
            raise ValueError("its header is cut short or garbled")
        return length
