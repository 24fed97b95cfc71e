"""Lists the architectures that the installed transformers can load.

Its tables are read from its source, since importing them takes seconds and brings in torch.
"""

import re
from collections.abc import Mapping
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from tokenpace.engine.backends.vision import takes_images


def loader_name(config: Mapping[str, Any]) -> str:
    """Names the class of transformers that loads the model, with its vision encoder if Tokenpace can use that."""
    kind = str(config.get("model_type"))
    as_vision = takes_images(config) or (kind not in causal_types() and kind in vision_types())
    return "AutoModelForImageTextToText" if as_vision else "AutoModelForCausalLM"


def causal_types() -> frozenset[str]:
    return _table("MODEL_FOR_CAUSAL_LM_MAPPING_NAMES")


def vision_types() -> frozenset[str]:
    return _table("MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES")


def known_types() -> frozenset[str]:
    """Returns every `model_type` that transformers can load, for any task."""
    return _table(r"MODEL_\w*MAPPING_NAMES")


@cache
def _table(name: str) -> frozenset[str]:
    file = distribution("transformers").locate_file("transformers/models/auto/modeling_auto.py")
    text = Path(str(file)).read_text(encoding="utf-8")
    tables = re.findall(rf"^{name} = OrderedDict\(.*?^\)", text, re.MULTILINE | re.DOTALL)
    return frozenset(re.findall(r'^ {8}\(\s*"([^"]+)",', "\n".join(tables), re.MULTILINE))
