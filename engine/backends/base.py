"""What the decode loop needs from a backend."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from tokenpace.engine.run import Runtime
from tokenpace.engine.sampler import Ids, Logits
from tokenpace.engine.target import Target


@dataclass(frozen=True)
class ModelFiles:
    """A model that is on disk and ready to load."""

    target: Target
    folder: Path
    compile_cache: Path
    trust_remote_code: bool
    rope_switch: int | None = None
    threads: int | None = None


class Backend(Protocol):
    """Used by one thread only. It holds the state of one batch at a time."""

    runtime: Runtime
    vocab_size: int | None
    device_memory_bytes: int | None
    """What the weights take on a device with memory of its own."""
    has_cache: bool
    """False if each step must read the whole sequence again."""
    rope_switch: int | None
    """The length past which every position is encoded anew (LongRoPE), so that the state must be rebuilt."""
    plain_attention: bool
    """Whether the state is a KV cache alone, which allows left padding and reading a prompt in chunks."""

    def reset(self) -> None:
        """Drop the state."""

    def forward(self, ids: Ids, mask: Ids, positions: Ids, keep: int = 1) -> Logits:
        """ids and positions [batch, new], mask [batch, past + new] → [batch, keep, vocabulary], for the last positions.

        The result is on the host, so the device has finished, and is valid until the next call.
        """

    def keep_rows(self, rows: Ids) -> None:
        """Drop the state of every other row of the batch."""

    def peak_device_memory(self) -> int | None:
        """Since the last call, for a device with memory of its own."""

    def close(self) -> None: ...
