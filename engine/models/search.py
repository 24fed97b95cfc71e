"""Finds models to choose from: the recommended ones, and those that a search of the Hub gives."""

import logging
import tomllib
from dataclasses import dataclass
from importlib import resources
from typing import Any

from tokenpace.engine.backends.registry import DEFAULT_CONVERTER
from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.errors import InputError, ModelError
from tokenpace.engine.core.units import count
from tokenpace.engine.models.hub import HUB_TIMEOUT_S, hub_httpx

log = logging.getLogger(__name__)

MAX_HITS = 20
MAX_CHARACTERS = 200
_ASKED = 100  # more than MAX_HITS, since most matches are in formats that cannot run here
_READABLE = {"safetensors", "pytorch", DEFAULT_CONVERTER}
# Vision models have a task of their own, and many GGUF repositories name none.
_TASKS = {"text-generation", "image-text-to-text", "any-to-any", None}
_USUAL_GGUF = "q4_k_m"
_PACKED = {"awq", "gptq", "mlx", "bitsandbytes", "compressed-tensors", "exl2", "fp8"}
_WEIGHT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}


@dataclass(frozen=True)
class Listing:
    """Describes a model on the Hub that has not been looked up yet."""

    source: Source
    download_bytes: int | None
    about: str


def _checkpoint(name: str, about: str, parameters: int | None, size: int | None, config: dict[str, Any]) -> Listing:
    return Listing(Source(name, "", True, {"model.safetensors": size}, config, parameters), size, about)


def recommended() -> list[Listing]:
    """Returns good models to start with, whose sizes are known with no network."""
    text = (resources.files("tokenpace.presets") / "guide" / "models.toml").read_text(encoding="utf-8")
    listings = []
    for name, entry in tomllib.loads(text).items():
        parameters = entry["million_parameters"] * 10**6
        listings.append(_checkpoint(name, entry["about"], parameters, 2 * parameters, entry["config"]))
    return listings


def search_hub(words: str) -> list[Listing]:
    """Returns the models that write text and whose ids hold the words, the most downloaded first."""
    from huggingface_hub import constants, errors, get_session
    from huggingface_hub.utils import build_hf_headers

    if len(words) > MAX_CHARACTERS:
        raise InputError(f"A search has at most {MAX_CHARACTERS} characters.")
    query: dict[str, Any] = {"search": words, "sort": "downloads", "limit": _ASKED}
    try:  # `list_models` would wait for ever on a Hub that does not answer
        answer = get_session().get(
            f"{constants.ENDPOINT}/api/models",
            params=query | {"expand": ["downloads", "gated", "safetensors", "gguf", "tags", "pipeline_tag"]},
            headers=build_hf_headers(),
            timeout=HUB_TIMEOUT_S,
        )
        return [_listing(hit) for hit in answer.raise_for_status().json() if _can_run(hit)][:MAX_HITS]
    except hub_httpx().HTTPStatusError as error:
        log.info("The Hub refused a search", exc_info=True)
        cause = f"it answered HTTP {error.response.status_code}"
    except (hub_httpx().TransportError, errors.OfflineModeIsEnabled):
        log.info("The Hub cannot be reached", exc_info=True)
        cause = "it cannot be reached, or this machine is set to work offline"
    except (ValueError, TypeError, KeyError, AttributeError):
        log.info("The Hub's answer to a search cannot be read", exc_info=True)
        cause = "its answer is not a list of models"
    raise ModelError(f"The Hub cannot be searched: {cause}. Choose from the list, or type a whole id or a folder.")


def _can_run(hit: dict[str, Any]) -> bool:
    tags = set(hit.get("tags") or ())
    return hit.get("pipeline_tag") in _TASKS and ("gguf" in tags or bool(tags & _READABLE and not tags & _PACKED))


def _listing(hit: dict[str, Any]) -> Listing:
    by_type = (hit.get("safetensors") or {}).get("parameters") or {}
    size = sum(number * _WEIGHT_BYTES.get(kind, 1) for kind, number in by_type.items())
    about = f"{count(hit.get('downloads') or 0, 'download')} last month"
    about += "; its terms must be accepted on the Hub" if hit.get("gated") else ""
    if not set(hit["tags"]) & _READABLE:  # a search lists no files, but nearly all GGUF repositories have this
        file, parameters = f"{_USUAL_GGUF}.gguf", (hit.get("gguf") or {}).get("total")
        return Listing(
            Source(hit["id"], "", True, {file: None}, {}, parameters, {_USUAL_GGUF: file}), None, f"GGUF; {about}"
        )
    return _checkpoint(hit["id"], about, sum(by_type.values()) or None, size or None, {})
