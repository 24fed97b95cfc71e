"""Good models to start with, known well enough to be judged with no network."""

import tomllib
from dataclasses import dataclass
from importlib import resources
from typing import Any

from tokenpace.engine.backends.source import Source


@dataclass(frozen=True)
class Listing:
    """A model on the Hub that has not been looked up yet."""

    source: Source
    download_bytes: int | None
    about: str


def listing(name: str, about: str, parameters: int | None, size: int | None, config: dict[str, Any]) -> Listing:
    return Listing(Source(name, "", True, {"model.safetensors": size}, config, parameters), size, about)


def recommended() -> list[Listing]:
    text = (resources.files("tokenpace.presets") / "guide" / "models.toml").read_text(encoding="utf-8")
    listings = []
    for name, entry in tomllib.loads(text).items():
        parameters = entry["million_parameters"] * 10**6
        listings.append(listing(name, entry["about"], parameters, 2 * parameters, entry["config"]))
    return listings
