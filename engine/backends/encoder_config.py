"""How a sentence encoder turns its tokens' states into one vector, as its sentence-transformers files say."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from tokenpace.engine.backends.source import ENCODER_MODULES, ENCODER_POOLING
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.files import read_json

_POOLING, _OWN = f"{ENCODER_POOLING}/config.json", "sentence_bert_config.json"
_SHARED = "config_sentence_transformers.json"
ENCODER_FILES = (ENCODER_MODULES, _POOLING, _OWN, _SHARED)
_POOLINGS = {"mean_tokens": "mean", "max_tokens": "max", "cls_token": "cls", "lasttoken": "lasttoken"}


@dataclass(frozen=True)
class EncoderConfig:
    pooling: str
    normalise: bool
    max_tokens: int
    lower_case: bool
    prompts: dict[str, str]
    """The prefixes that the encoder was trained with, by name, such as "query"."""
    default_prompt: str


def read_encoder_config(name: str, folder: Path) -> EncoderConfig:
    """Reads the files of a sentence-transformers model, and refuses one whose vectors would come out differently."""
    way_out = "Choose an encoder such as sentence-transformers/all-MiniLM-L6-v2."
    try:
        listed = TypeAdapter(list[dict[str, object]]).validate_json((folder / ENCODER_MODULES).read_bytes())
    except ValidationError as error:
        raise InputError(f"The {ENCODER_MODULES} of {name} is damaged. Download or save the model again.") from error
    layers = {str(module.get("type")).rpartition(".")[2] for module in listed}
    if other := sorted(layers - {"Transformer", "Pooling", "Normalize"}):
        raise InputError(f"{name} has a {other[0][:40]} layer after its transformer, which is not run here. {way_out}")
    pooling = read_json(folder / _POOLING)
    modes = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if "pooling_mode_" in key and on]
    mode = pooling.get("pooling_mode") or (_POOLINGS.get(modes[0]) if len(modes) == 1 else None)
    if mode not in _POOLINGS.values() or not pooling.get("include_prompt", True):
        raise InputError(f"{name} pools its tokens in a way that is not run here. {way_out}")
    own, shared = read_json(folder / _OWN), read_json(folder / _SHARED)
    limits = (
        read_json(folder / "config.json").get("max_position_embeddings"),
        read_json(folder / "tokenizer_config.json").get("model_max_length"),
    )
    prompts = shared.get("prompts") or {}
    return EncoderConfig(
        pooling=str(mode),
        normalise="Normalize" in layers,
        max_tokens=int(own.get("max_seq_length") or min(filter(None, limits), default=512)),
        lower_case=bool(own.get("do_lower_case")),
        prompts=prompts,
        default_prompt=prompts.get(shared.get("default_prompt_name"), ""),
    )
