"""`tokenpace install`"""

import sys
from typing import Annotated

import typer

from tokenpace.engine.core.errors import NotInstalled
from tokenpace.ui.cli.options import EngineOptions
from tokenpace.ui.cli.output import follow, say


def install(
    backend: Annotated[str, typer.Argument(help="What to install: llamacpp, or openvino for its model converter.")],
) -> None:
    """Install an optional backend, once for this machine."""
    with EngineOptions().open() as engine:
        follow(engine.models.install(backend))
    say(f"{backend} is installed. Name it in a target, as in MODEL@{backend}.")


def offer_install(error: NotInstalled) -> bool:
    """Offers a person at a terminal to install what is missing. Returns True if the command can be run again."""
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        return False
    with EngineOptions().open() as engine:
        say(engine.models.installable().get(error.backend, ""))
        try:
            if not typer.confirm("Install it now?", default=True, err=True):
                return False
        except typer.Abort:
            return False
        follow(engine.models.install(error.backend))
    return True
