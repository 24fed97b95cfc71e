"""`tokenpace servers`"""

from tokenpace.ui.cli.options import AsJson, EngineOptions
from tokenpace.ui.cli.output import print_json, print_text, say


def servers(as_json: AsJson = False) -> None:
    """Look for a running Ollama or LM Studio on this machine, and list its models as targets."""
    with EngineOptions().open() as engine:
        found = engine.find_servers()
    if as_json:
        return print_json(found)
    for server in found:
        print_text(f"{server.program} is running. Add --endpoint {server.name}={server.url} to use:\n")
        print_text("".join(f"  {target}\n" for target in server.targets) or "  (it has no models yet)\n")
    if not found:
        say("Neither Ollama nor LM Studio answers on its usual port. Start one, or name it with --endpoint NAME=URL.")
