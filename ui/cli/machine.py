"""`tokenpace serve`, `doctor`, `servers` and `install`, which serve from this machine, inspect it and set it up."""

import gc
import re
import sys
import textwrap
from typing import Annotated, Any

import typer
from typer import Argument, Option

from tokenpace.engine.core.errors import InputError, NotInstalled
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import format_size
from tokenpace.ui.cli.options import AsJson, EndpointOption, EngineOptions, OfferedOption, PlainEngine
from tokenpace.ui.cli.output import print_json, print_table, print_text, say, wait_for


def serve(
    options: EngineOptions,
    host: Annotated[str, Option(help="The address to listen on. Any but loopback means public mode.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free port.")] = 7860,
    model: OfferedOption = None,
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
    gc.disable()  # the imports' objects live as long as the process, so collecting would only slow the start
    from tokenpace.ui.server.app import run_server

    gc.freeze()
    gc.enable()
    with options.open() as engine:
        run_server(engine, targets, host, port, not no_browser and sys.stderr.isatty(), say, api_key, public)


def doctor(as_json: AsJson = False, endpoint: EndpointOption = None) -> None:
    """Show devices, endpoints, versions, folders and problems. Exits with 1 if there is a problem."""
    from tokenpace.engine.doctor import diagnose

    with EngineOptions(endpoint=endpoint).open() as engine:
        report = diagnose(engine)
    if as_json:
        print_json(report)
    else:
        for title, rows in _findings(report).items():
            if rows:
                print_table((title, ""), rows)
                print_text("\n")
    if report["problems"]:
        raise typer.Exit(1)


def _findings(report: dict[str, Any]) -> dict[str, list[tuple[str, str]]]:
    """Returns the doctor's report as rows under titles."""

    def device(found: dict[str, Any]) -> tuple[str, str]:
        if found["unavailable"]:
            return found["name"], f"{found['label']}: unavailable, {found['unavailable']}"
        return found["name"], _listing(found["label"], found["precisions"])

    def endpoint(found: dict[str, Any]) -> tuple[str, str]:
        key = f"key from {found['key_env']}" if found["key_env"] else "no key"
        return found["name"], _listing(f"{found['url']}, {key}", found["models"] or ["no models listed"])

    machine, free = report["machine"], format_size(report["available_memory_bytes"])
    return {
        "Machine": [
            ("CPU", f"{machine['cpu']}, {machine['cores']} cores, {machine['os']}"),
            ("memory", f"{free} free of {format_size(machine['memory_bytes'])}"),
            ("budget", f"{format_size(report['memory_budget_bytes'])} for loaded models"),
            ("disk", f"{format_size(report['free_disk_bytes'])} free"),
        ],
        "Devices": list(map(device, report["devices"])),
        "Endpoints": list(map(endpoint, report["endpoints"])),
        "Matrix products": list(report["kernels"].items()),
        "Versions": list(report["versions"].items()),
        "Folders": list(report["folders"].items()),
        "Problems": [("", problem) for problem in report["problems"] or ["None found."]],
    }


def _listing(heading: str, names: list[str]) -> str:
    """Lists names in lines that fit a terminal: llama.cpp alone has dozens of precisions."""
    return textwrap.fill(f"{heading}: {', '.join(names)}", 64, break_long_words=False, break_on_hyphens=False)


def servers(engine: PlainEngine, as_json: AsJson = False) -> None:
    """Look for a running Ollama or LM Studio on this machine, and list its models as targets."""
    found = engine.find_servers()
    if as_json:
        return print_json(found)
    for server in found:
        print_text(f"{server.program} is running. Add --endpoint {server.name}={server.url} to use:\n")
        print_text("".join(f"  {target}\n" for target in server.targets) or "  (it has no models yet)\n")
    if not found:
        say("Neither Ollama nor LM Studio answers on its usual port. Start one, or name it with --endpoint NAME=URL.")


def install(
    engine: PlainEngine,
    backend: Annotated[str, Argument(help="What to install: llamacpp, or openvino for its model converter.")],
) -> None:
    """Install an optional backend, once for this machine."""
    wait_for(engine.models.install(backend))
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
        wait_for(engine.models.install(error.backend))
    return True
