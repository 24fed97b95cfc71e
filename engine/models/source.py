"""Moved to backends/source.py."""

from tokenpace.engine.backends.source import Source

__all__ = ["Source"]
