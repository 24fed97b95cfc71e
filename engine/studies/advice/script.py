"""A short program that runs a target without Tokenpace."""

from tokenpace.engine.backends.registry import provider_of
from tokenpace.engine.models.placer import Placed


def write_script(placed: Placed, fallback_template: str | None) -> str | None:
    """None if its backend has none to offer."""
    return provider_of(placed.option.target.device).write_script(placed.ready, fallback_template)
