"""`tokenpace serve`"""

import sys
from typing import Annotated

from typer import Option

from tokenpace.engine.target import Target
from tokenpace.ui.cli.options import EngineOptions, with_groups
from tokenpace.ui.cli.output import say


@with_groups
def serve(
    options: EngineOptions,
    host: Annotated[str, Option(help="The address to listen on. There is no login.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free port.")] = 7860,
    model: Annotated[
        list[str] | None,
        Option("--model", "-m", metavar="TARGET", help="Offer this target; the page opens on the first. Repeatable."),
    ] = None,
    no_browser: Annotated[bool, Option("--no-browser", help="Do not open the page.")] = False,
) -> None:
    """Serve the page."""
    targets = [Target.parse(text) for text in model or []]
    from tokenpace.ui.web.server import run_server

    with options.open() as engine:
        run_server(engine, targets, host, port, open_browser=not no_browser and sys.stderr.isatty(), announce=say)
