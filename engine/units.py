"""Sizes and times as people read and type them."""

import re

from tokenpace.engine.errors import InputError

UNKNOWN = "–"
_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?)\s*([kmgt])(i?)b?", re.IGNORECASE | re.ASCII)


def parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    if not match or float(match[1]) == 0:
        raise InputError(f"{text!r} is not a size. Write a positive number and a unit, such as 8GB or 512MiB.")
    base = 1024 if match[3] else 1000
    return int(float(match[1]) * base ** ("kmgt".index(match[2].lower()) + 1))


def format_size(size: float | None) -> str:
    if size is None:
        return UNKNOWN
    if size >= 1e9:
        return f"{size / 1e9:.2f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    return f"{seconds * 1000:.0f} ms" if seconds < 0.9995 else f"{seconds:.2f} s"


def format_rate(tokens_per_second: float | None) -> str:
    return UNKNOWN if tokens_per_second is None else f"{tokens_per_second:.1f} tokens/s"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
