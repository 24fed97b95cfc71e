"""Model servers that run on this machine. They are looked for only when the user asks."""

from dataclasses import dataclass

KNOWN_SERVERS = {
    "ollama": ("Ollama", "http://127.0.0.1:11434/v1"),
    "lmstudio": ("LM Studio", "http://127.0.0.1:1234/v1"),
}
"""The endpoint's name → the program, and where it listens unless it is told otherwise."""


@dataclass(frozen=True)
class FoundServer:
    name: str
    """Of its endpoint."""
    program: str
    url: str
    targets: list[str]
