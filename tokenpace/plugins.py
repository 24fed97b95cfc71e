"""What another package needs to add a backend. docs/architecture.md shows how."""

from tokenpace.engine.backends.base import Backend, Feed, Logits
from tokenpace.engine.backends.paged import PagedBackend
from tokenpace.engine.backends.provider import (
    RECIPE_FILE,
    ConversionJob,
    Effort,
    ModelFiles,
    Preparation,
    Provider,
    ReadyModel,
)
from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.devices import Device, DeviceTraits
from tokenpace.engine.core.precision import BF16, FP16, FP32, INT4, INT8, Precision
from tokenpace.engine.core.run import Runtime

__all__ = [
    "BF16",
    "FP16",
    "FP32",
    "INT4",
    "INT8",
    "RECIPE_FILE",
    "Backend",
    "ConversionJob",
    "Device",
    "DeviceTraits",
    "Effort",
    "Feed",
    "Logits",
    "ModelFiles",
    "PagedBackend",
    "Precision",
    "Preparation",
    "Provider",
    "ReadyModel",
    "Runtime",
    "Source",
]
