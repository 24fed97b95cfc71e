"""Recognises checkpoints whose weights were quantised before they were published."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

BITSANDBYTES, FP8, MXFP4 = "bitsandbytes", "fp8", "mxfp4"
_LABELS = {
    BITSANDBYTES: "bitsandbytes",
    "compressed-tensors": "compressed-tensors",
    "modelopt": "ModelOpt",
    "auto-round": "AutoRound",
    "bitnet": "BitNet",
    "quanto": "Quanto",
    "quark": "Quark",
    "torchao": "torchao",
    "": "an unnamed method",
}


@dataclass(frozen=True)
class Quantisation:
    method: str
    """The quantisation method, as transformers names it."""
    precision: str | None = None
    """The only precision that the checkpoint runs in. If this is None, its weights are expanded to any as they load."""

    @property
    def label(self) -> str:
        return _LABELS.get(self.method, self.method.upper())


def quantisation_of(config: dict[str, Any], files: Collection[str] = ()) -> Quantisation | None:
    places = (config, config.get("text_config"))
    found = (place.get("quantization_config") for place in places if isinstance(place, dict))
    settings = next((each for each in found if each and isinstance(each, dict)), {})
    if isinstance(mlx := config.get("quantization"), dict) and "bits" in mlx:
        return Quantisation("mlx")
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return Quantisation(BITSANDBYTES, "int4" if settings.get("load_in_4bit") else "int8")
    if method := settings.get("quant_method"):
        return Quantisation(str(method).lower()[:40])
    if "hf_quant_config.json" in files:
        return Quantisation("modelopt")
    return Quantisation("") if settings else None
