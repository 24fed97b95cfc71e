"""Moved to backends/memory.py."""

from tokenpace.engine.backends import memory
from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.precision import COMMON


def weight_bytes(source: Source, precision: str) -> int | None:
    return memory.weight_bytes(source, COMMON[precision])
