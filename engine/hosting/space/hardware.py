"""The machines that a Space can have."""

from dataclasses import dataclass

from tokenpace.engine.core.errors import InputError

BASIC = "cpu-basic"
ZERO_GPU = "zero-a10g"
ZERO_GPU_PINS = {"torch": "2.13.0", "torchvision": "0.28.0"}  # the newest that ZeroGPU supports
BASIC_MEMORY_BYTES = 16 * 10**9


@dataclass(frozen=True)
class Hardware:
    name: str
    """The Hub's name for the hardware, such as cpu-basic."""

    @classmethod
    def parse(cls, text: str) -> "Hardware":
        from huggingface_hub import SpaceHardware

        names = {"cpu": BASIC, "zerogpu": ZERO_GPU} | {known.value: known.value for known in SpaceHardware}
        if text.strip().lower() not in names:
            raise InputError(f"Unknown hardware {text[:40]!r}. Choose from {', '.join(names)}.")
        return cls(names[text.strip().lower()])

    @property
    def has_gpu(self) -> bool:
        return not self.name.startswith("cpu")

    @property
    def billed(self) -> bool:
        """Says whether the Hub charges by the hour for this hardware."""
        return self.name not in (BASIC, ZERO_GPU)

    @property
    def python_version(self) -> str:
        return "3.12.12" if self.name == ZERO_GPU else "3.11"  # ZeroGPU has no 3.11

    @property
    def pins(self) -> dict[str, str]:
        return ZERO_GPU_PINS if self.name == ZERO_GPU else {}

    def __str__(self) -> str:
        return "ZeroGPU" if self.name == ZERO_GPU else self.name
