"""`tokenpace serve`"""

import gc
import re
import sys
from typing import Annotated

from typer import Option

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.target import Target
from tokenpace.ui.cli.options import EngineOptions, with_groups
from tokenpace.ui.cli.output import say


@with_groups
def serve(
    options: EngineOptions,
    host: Annotated[str, Option(help="The address to listen on. Any but loopback means public mode.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free port.")] = 7860,
    model: Annotated[
        list[str] | None,
        Option("--model", "-m", metavar="TARGET", help="Offer this target; the page opens on the first. Repeatable."),
    ] = None,
    no_browser: Annotated[bool, Option("--no-browser", help="Do not open the page.")] = False,
    api_key: Annotated[
        str | None,
        Option(
            envvar="TOKENPACE_API_KEY",
            metavar="KEY",
            help="Require this key for the API. On a network address the page asks for it too, unless --public.",
        ),
    ] = None,
    public: Annotated[
        bool | None,
        Option(
            "--public/--private",
            envvar="TOKENPACE_PUBLIC",
            help="Keep visitors apart and within limits, or give everyone everything. By default the address decides.",
        ),
    ] = None,
) -> None:
    """Serve the page, and an OpenAI-compatible API on the same port."""
    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key := api_key.strip()):
        raise InputError("The API key must be ASCII letters, digits or signs, with no spaces, and not empty.")
    targets = [Target.parse(text) for text in model or []]
    gc.disable()  # what these imports make lasts as long as the process, so collecting would only slow the start
    from tokenpace.ui.server.app import run_server

    gc.freeze()
    gc.enable()
    with options.open() as engine:
        run_server(engine, targets, host, port, not no_browser and sys.stderr.isatty(), say, api_key, public)
