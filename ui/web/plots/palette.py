"""Moved to engine/core/appearance.py."""

from tokenpace.engine.core.appearance import COLOURS, SHAPES, Palette

__all__ = ["COLOURS", "SHAPES", "Palette"]
