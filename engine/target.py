"""A target names what runs: MODEL[@DEVICE[/PRECISION]]."""

import re
from dataclasses import dataclass

from tokenpace.engine.errors import InputError

AUTO = "auto"
PRECISIONS = ("fp32", "fp16", "bf16", "int8", "int4")
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_DEVICE = re.compile(r"auto|cpu|cuda(:(0|[1-9]\d{0,2}))?|openvino(:(GPU|NPU)(\.\d{1,3})?)?", re.ASCII)


@dataclass(frozen=True)
class Target:
    model: str
    device: str = AUTO
    precision: str = AUTO

    def __post_init__(self) -> None:
        if not self.model.strip() or not self.model.isprintable():
            raise InputError(f"Name a model on one line: a Hub id such as {DEFAULT_MODEL}, a preset or a folder.")
        if not _DEVICE.fullmatch(self.device):
            raise InputError(
                f"Unknown device {self.device!r}. Use auto, cpu, cuda, cuda:N, openvino, openvino:GPU or "
                "openvino:NPU. If the model's folder has an @ in its path, end the target with @auto."
            )
        if self.precision not in (AUTO, *PRECISIONS):
            raise InputError(f"Unknown precision {self.precision!r}. Use auto, {', '.join(PRECISIONS)}.")

    @classmethod
    def parse(cls, text: str) -> "Target":
        model, at, placement = text.rpartition("@")
        if not at:
            return cls(text.strip())
        device, slash, precision = placement.partition("/")
        kind, colon, unit = device.strip().partition(":")
        device = f"{kind.lower()}{colon}{unit.upper()}"
        return cls(
            model.strip(),
            "openvino" if device == "openvino:CPU" else device,
            precision.strip().lower() if slash else AUTO,
        )

    @property
    def device_kind(self) -> str:
        return self.device.partition(":")[0]

    def __str__(self) -> str:
        return f"{self.model}@{self.device}/{self.precision}"
