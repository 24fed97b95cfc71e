"""How a model's weights are stored. Backends share the five precisions here, and can add their own."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

RECIPE_NAME = re.compile(r"(int8|int4)-[a-z0-9][a-z0-9.-]{0,39}")


@dataclass(frozen=True)
class Precision:
    name: str
    bits: float
    """The bits of one weight, not counting scales."""
    bytes_per_parameter: float
    """The average over a whole model, counting scales and the layers that stay wider."""
    exponent_bits: int = 0
    """The bits of a float's exponent, or 0 for quantised weights."""
    recipe: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """What the backend needs to know to make such weights, as JSON."""
    base: str | None = None
    """For a quantisation recipe, the precision that it is based on: `int4` for `int4-sym`."""

    @property
    def quantised(self) -> bool:
        return not self.exponent_bits

    @property
    def exact(self) -> bool:
        """Whether the precision loses nothing, and so can be the reference for others."""
        return self.bits >= 32

    @property
    def fidelity(self) -> tuple[float, int]:
        """A sort key that is greater for a precision that keeps more of the model."""
        return self.bits, self.exponent_bits


FP32 = Precision("fp32", 32, 4.0, exponent_bits=8)
FP16 = Precision("fp16", 16, 2.0, exponent_bits=5)
BF16 = Precision("bf16", 16, 2.0, exponent_bits=8)
INT8 = Precision("int8", 8, 1.0)
INT4 = Precision("int4", 4, 0.7)
