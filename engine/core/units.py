"""Sizes and times as people read and type them."""

import re

from tokenpace.engine.core.errors import InputError

UNKNOWN = "–"
_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?)\s*([kmgt])(i?)b?", re.IGNORECASE | re.ASCII)
_SECONDS = re.compile(r"((?:\d{1,9}\.?\d{0,15}|\.\d{1,15})(?:e-?\d{1,2})?)\s*(m?s)?", re.IGNORECASE | re.ASCII)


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


def format_duration(seconds: float) -> str:
    """Formats a rough duration, such as the time left."""
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def parse_seconds(text: str) -> float:
    match = _SECONDS.fullmatch(text.strip())
    if not match or float(match[1]) == 0:
        raise InputError(f"{text[:80]!r} is not a time. Write a positive number of seconds, such as 0.5, or 500ms.")
    return float(match[1]) / (1000 if (match[2] or "").lower() == "ms" else 1)


def parse_counts(text: str, name: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not all(part.isdecimal() and len(part) < 10 for part in parts):
        raise InputError(f"{name} takes a whole number, or several such as 1,2,4, not {text[:80]!r}.")
    return [int(part) for part in parts]


def parse_share(text: str) -> float:
    match = re.fullmatch(r"\s*(\d{1,3}\.?\d*|\.\d+)\s*(%?)\s*", text)
    if not match or (share := float(match[1]) / (100 if match[2] else 1)) > 1:
        raise InputError(f"{text[:80]!r} is not an accuracy. Write a share such as 0.8, or 80%.")
    return share
