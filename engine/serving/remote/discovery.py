"""Names the model servers that may run on this machine. They are looked for only when the user asks."""

from dataclasses import dataclass

KNOWN_SERVERS = {
    "ollama": ("Ollama", "http://127.0.0.1:11434/v1"),
    "lmstudio": ("LM Studio", "http://127.0.0.1:1234/v1"),
}
"""Maps an endpoint's name to its program, and to the address where that listens by default."""


@dataclass(frozen=True)
class FoundServer:
    name: str
    """The name of the endpoint that stands for this server."""
    program: str
    url: str
    targets: list[str]
