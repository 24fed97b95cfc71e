"""Tokenpace's public Python API: the names in `__all__`, and `tokenpace.plugins`. Every other module is internal."""

import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

# Libraries read these once, when they are imported.
os.environ.update(
    GRADIO_ANALYTICS_ENABLED="False",
    GRADIO_ANALYTICS_CACHE_FREQUENCY=str(2**62),  # else it tabulates its events with pandas after each one
    HF_HUB_DISABLE_TELEMETRY="1",
    NNCF_CI="1",
    OPENVINO_TELEMETRY_OPTOUT="1",
)

# In a checkout, engine/, ui/ and presets/ lie beside this folder, until run.py links them into it.
if not (Path(__file__).parent / "engine").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

if TYPE_CHECKING:
    from tokenpace.engine.public import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """Imports the engine at first use, so that `tokenpace --help` does not wait for it."""
    if name == "__all__" or name[:1].isupper():
        public = vars(importlib.import_module("tokenpace.engine.public"))
        if name == "__all__":
            return sorted(each for each in public if each[0].isupper())
        if name in public:
            return public[name]
    raise AttributeError(f"module 'tokenpace' has no attribute {name!r}")
