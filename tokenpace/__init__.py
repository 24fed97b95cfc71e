"""Tokenpace's public Python API: the names in `__all__`. Every other module is internal."""

import os
from pathlib import Path

__version__ = "0.1.0"

# Libraries read these once, when they are imported.
os.environ.update(
    GRADIO_ANALYTICS_ENABLED="False",
    HF_HUB_DISABLE_TELEMETRY="1",
    NNCF_CI="1",
    OPENVINO_TELEMETRY_OPTOUT="1",
)

# In a checkout, engine/, ui/ and presets/ lie beside this folder, not in it.
if not (Path(__file__).parent / "engine").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

from tokenpace.engine.engine import Engine
from tokenpace.engine.errors import Cancelled, InputError, ModelError, StorageError, TokenpaceError
from tokenpace.engine.events import Delta, Event, Finished, Progress, Refused, Started
from tokenpace.engine.request import Message, Request
from tokenpace.engine.run import Run, Runtime
from tokenpace.engine.settings import Settings
from tokenpace.engine.stream import Stream
from tokenpace.engine.target import Target

__all__ = [
    "Cancelled",
    "Delta",
    "Engine",
    "Event",
    "Finished",
    "InputError",
    "Message",
    "ModelError",
    "Progress",
    "Refused",
    "Request",
    "Run",
    "Runtime",
    "Settings",
    "Started",
    "StorageError",
    "Stream",
    "Target",
    "TokenpaceError",
]
