"""Lists GGUF's file types as precisions, with the numbers that llama.cpp gives them."""

import re

from tokenpace.engine.core.precision import Precision


def _quantised(name: str, file_type: int | None, stored_bits: float) -> Precision:
    """Returns a quantised precision. `stored_bits` is a small model's mean bits per weight, wider tensors included."""
    bits = int(re.findall(r"\d", name)[0])
    return Precision(name, bits, stored_bits / 8, recipe={} if file_type is None else {"file_type": file_type})


F32 = Precision("f32", 32, 4.0, exponent_bits=8, recipe={"file_type": 0})
F16 = Precision("f16", 16, 2.0, exponent_bits=5, recipe={"file_type": 1})
BF16 = Precision("bf16", 16, 2.0, exponent_bits=8, recipe={"file_type": 32})
# In the order that `auto` prefers. A row with no file type number is a publisher's own mix of tensor types.
QUANTISED = tuple(
    _quantised(*row)
    for row in (
        ("q8_0", 7, 8.5),
        ("q6_k", 18, 6.6),
        ("q5_k_m", 17, 5.8),
        ("q4_k_m", 15, 5.1),
        ("iq4_nl", 25, 5.0),
        ("q4_0", 2, 5.0),
        ("q8_k_xl", None, 10.0),
        ("q6_k_xl", None, 7.5),
        ("q6_k_l", None, 7.0),
        ("q5_k_xl", None, 6.0),
        ("q5_k_l", None, 6.2),
        ("q5_k_s", 16, 5.7),
        ("q5_1", 9, 6.1),
        ("q5_0", 8, 5.7),
        ("q4_k_xl", None, 5.2),
        ("q4_k_l", None, 5.5),
        ("q4_k_s", 14, 4.8),
        ("q4_1", 3, 5.2),
        ("iq4_xs", 30, 4.5),
        ("mxfp4", 38, 4.6),
        ("nvfp4", 39, 4.8),
        ("q3_k_xl", None, 4.6),
        ("q3_k_l", 13, 4.4),
        ("q3_k_m", 12, 4.1),
        ("q3_k_s", 11, 3.8),
        ("iq3_m", 27, 3.9),
        ("iq3_s", 26, 3.8),
        ("iq3_xs", 22, 3.6),
        ("iq3_xxs", 23, 3.3),
        ("q2_k_xl", None, 3.5),
        ("q2_k_l", None, 3.6),
        ("q2_k", 10, 3.3),
        ("q2_k_s", 21, 3.1),
        ("q2_0", 41, 2.6),
        ("iq2_m", 29, 3.0),
        ("iq2_s", 28, 2.8),
        ("iq2_xs", 20, 2.7),
        ("iq2_xxs", 19, 2.5),
        ("tq2_0", 37, 2.6),
        ("tq1_0", 36, 2.3),
        ("iq1_m", 31, 2.2),
        ("iq1_s", 24, 2.1),
        ("q1_0", 40, 1.6),
    )
)
PRECISIONS = (F32, F16, BF16, *QUANTISED)
PREFERRED = tuple(precision.name for precision in (*QUANTISED, F16, BF16, F32))
WRITTEN = (F16, *QUANTISED[:6])
"""A model can be converted to these precisions."""

BY_FILE_TYPE = {precision.recipe["file_type"]: precision.name for precision in PRECISIONS if precision.recipe}
_SPELLINGS = {precision.name: precision.name for precision in PRECISIONS} | {"fp16": "f16", "fp32": "f32"}
_SPELLINGS |= {f"q{bits}_k": f"q{bits}_k_m" for bits in (3, 4, 5)}  # llama.cpp's quantiser takes these short forms
_IN_A_NAME = re.compile(
    rf"(?<![a-z0-9])({'|'.join(sorted(_SPELLINGS, key=len, reverse=True))})(?![a-z0-9]|_x*\w\b|_\d)"
)


def in_file_name(path: str) -> str | None:
    """Returns the precision in a file's name. Of several it takes the last: `model-f16-q4_0.gguf` is q4_0, from f16."""
    found = _IN_A_NAME.findall(path.lower())
    return _SPELLINGS[found[-1]] if found else None
