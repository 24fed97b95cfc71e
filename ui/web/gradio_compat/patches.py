"""Replacing a part of Gradio, and saying so if it is not there."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

log = logging.getLogger(__name__)

CHECKED_VERSION = "6.34.0"
"""What this folder was checked against, by hand where it relies on Gradio's scripts."""


def patch(owner: Any, name: str, value: Any) -> bool:
    """Whether there was such a part. Python would add a missing one without a word, and nothing would read it."""
    if name not in vars(owner):
        log.warning(
            "This Gradio has no %s.%s, so the page may be slower or use more memory. Install gradio==%s.",
            getattr(owner, "__name__", type(owner).__name__),
            name,
            CHECKED_VERSION,
        )
        return False
    setattr(owner, name, value)
    return True


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = vars(owner).get(name)
    found = patch(owner, name, value)
    try:
        yield
    finally:
        if found:
            setattr(owner, name, original)
