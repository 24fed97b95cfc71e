"""What the decode loop needs from a backend."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenpace.engine.core.run import Runtime
from tokenpace.engine.text.image_tokens import Features, ImageSpan, Tile

Logits = NDArray[np.float32]


class Feed(NamedTuple):
    """Tokens for one sequence, whose state is kept under `slot`. They follow its first `start` tokens."""

    slot: int
    start: int
    ids: Sequence[int]
    keep: int = 1
    """How many of the last positions need logits."""
    spans: tuple[ImageSpan, ...] = ()
    """All the pictures' tiles in the sequence. Those among these tokens have been encoded."""

    @property
    def end(self) -> int:
        return self.start + len(self.ids)


class Backend(ABC):
    """Used by one thread at a time."""

    runtime: Runtime
    vocab_size: int | None
    warnings: tuple[str, ...] = ()
    """For each run: that a slower path was taken than the device's best, and why."""
    device_memory_bytes: int | None = None
    """What the weights take on a device with memory of its own."""
    has_cache = True
    """False if each step must read the whole sequence again."""
    rope_switch: int | None = None
    """The length past which every position is encoded anew (LongRoPE), so that the state must be rebuilt."""
    chunk_tokens: int | None = 256
    """A prompt is read this much at a time, so that Stop is seen and activations stay small. None reads it whole."""
    shares_steps = False
    """Whether a step can take more than one feed."""
    rewinds = False
    """Whether a feed can start anywhere in what its slot holds, and not just at its start or end."""
    takes_images = False
    """Whether it can encode a tile, and heeds a feed's spans."""
    proposal_cost = 0.25
    """What each further token adds to a step, as a share of a one-token step."""

    @abstractmethod
    def step(self, feeds: Sequence[Feed]) -> Logits:
        """[kept positions, vocabulary], in the order of the feeds.

        The result is on the host, so the device has finished, and is valid until the next step.
        """

    @abstractmethod
    def release(self, slot: int) -> None:
        """Drop a sequence's state, if it has any."""

    @abstractmethod
    def close(self) -> None: ...

    def copy(self, source: int, slot: int, length: int) -> None:
        """Begin a slot with another's first tokens. Only for a backend that rewinds."""
        raise NotImplementedError

    def encode_tile(self, tile: Tile) -> Features:
        """Only for a backend that takes images."""
        raise NotImplementedError

    @property
    def needs_preparing(self) -> bool:
        return False

    def prepare(self) -> None:
        """Does slow work that speeds later steps up, such as compiling. It runs on the steps' thread, between runs."""
        return None

    def peak_device_memory(self) -> int | None:
        """Since the last call, for a device with memory of its own."""
        return None

    def take_delays(self) -> list[str]:
        """What has held up the steps since the last call, such as compiling."""
        return []
