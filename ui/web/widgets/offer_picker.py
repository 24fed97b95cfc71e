"""Moved to picker.py."""

from tokenpace.ui.web.widgets.picker import target_picker

__all__ = ["target_picker"]
