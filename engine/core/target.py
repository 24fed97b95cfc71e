"""A target names what runs: MODEL[@DEVICE[/PRECISION]], or MODEL@ENDPOINT."""

import re
from dataclasses import dataclass

from tokenpace.engine.core.errors import InputError

AUTO = "auto"
PRECISIONS = ("fp32", "fp16", "bf16", "int8", "int4")
HIGHEST_FIRST = ("fp32", "bf16", "fp16", "int8", "int4")
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_DEVICE = re.compile(r"auto|cpu|cuda(:(0|[1-9]\d{0,2}))?|openvino(:(GPU|NPU)(\.\d{1,3})?)?", re.ASCII)
_ENDPOINT = re.compile(r"[a-z][a-z0-9_-]{0,39}")
# These read as something on this machine, so none may send a prompt elsewhere.
_HARDWARE = re.compile(r"auto|openvino|(cpu|cuda|gpu|npu|tpu|xpu|mps|rocm|fp|bf|int)\d*")
_DEVICES = "auto, cpu, cuda, cuda:N, openvino, openvino:GPU or openvino:NPU"


def is_endpoint_name(name: str) -> bool:
    return bool(_ENDPOINT.fullmatch(name)) and not _HARDWARE.fullmatch(name)


def unknown_device(device: str, advice: str = "") -> InputError:
    return InputError(
        f"Unknown device {device!r}. Use {_DEVICES}. {advice}"
        "If the model's folder has an @ in its path, end the target with @auto."
    )


@dataclass(frozen=True)
class Target:
    model: str
    device: str = AUTO
    precision: str = AUTO

    def __post_init__(self) -> None:
        if not self.model.strip() or not self.model.isprintable():
            raise InputError(f"Name a model on one line: a Hub id such as {DEFAULT_MODEL}, a preset or a folder.")
        if self.remote and not is_endpoint_name(self.device):
            raise unknown_device(self.device)
        if self.remote and self.precision != AUTO:
            raise unknown_device(self.device, "If it is a remote endpoint, leave out the precision. ")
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

    @classmethod
    def parse_local(cls, text: str) -> "Target":
        """For work that needs the model itself."""
        target = cls.parse(text)
        if target.remote:
            raise unknown_device(
                target.device, "A remote endpoint will not do here: this needs the model's weights or logits. "
            )
        return target

    @property
    def remote(self) -> bool:
        """The device is an endpoint's name. Only an Engine knows whether there is such an endpoint."""
        return not _DEVICE.fullmatch(self.device)

    @property
    def device_kind(self) -> str:
        return self.device.partition(":")[0]

    def __str__(self) -> str:
        return f"{self.model}@{self.device}" + ("" if self.remote else f"/{self.precision}")


def covers_placement(wanted: Target, actual: Target) -> bool:
    """In device and precision, with `auto` standing for any."""
    return wanted.device in (AUTO, actual.device, actual.device_kind) and wanted.precision in (AUTO, actual.precision)
