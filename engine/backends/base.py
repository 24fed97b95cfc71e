"""Defines how the decode loop drives a runtime: feeds of tokens go in, and logits come out."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenpace.engine.core.run import Runtime
from tokenpace.engine.text.image_tokens import Features, ImageSpan, Tile

Logits = NDArray[np.float32]


class Feed(NamedTuple):
    """Tokens for the model to read next. They go into the sequence `slot`, from position `start`."""

    slot: int
    start: int
    ids: Sequence[int]
    keep: int = 1
    """Logits are returned for this many of the feed's last tokens."""
    spans: tuple[ImageSpan, ...] = ()
    """The tiles of all pictures in the sequence. Tiles that overlap this feed are already encoded."""

    @property
    def end(self) -> int:
        return self.start + len(self.ids)


class Backend(ABC):
    """A backend is a loaded model, which turns tokens into logits and keeps the KV cache. It is not thread-safe."""

    runtime: Runtime
    vocab_size: int | None
    warnings: tuple[str, ...] = ()
    """Every run gets these notices, which say why the model runs more slowly than the device allows."""
    device_memory_bytes: int | None = None
    """The memory that the weights take on a device with memory of its own, such as a GPU."""
    has_cache = True
    """If this is False, the model has no KV cache, and each step must read the whole sequence again."""
    rope_switch: int | None = None
    """Past this length LongRoPE changes its frequencies, so the whole sequence must be read again."""
    chunk_tokens: int | None = 256
    """Prefill's chunk size, which keeps it cancellable and its memory small. If this is None, a prompt is one chunk."""
    shares_steps = False
    """If this is True, one step can batch the feeds of several sequences."""
    rewinds = False
    """If this is True, the KV cache can be truncated, so a feed can start at any position that its slot holds."""
    takes_images = False
    """If this is True, the backend can encode a picture's tiles, and uses a feed's `spans`."""
    needs_preparing = False
    """If this is True, `prepare` is called before the next run."""
    proposal_cost = 0.25
    """The time that each speculative token adds to a step, as a share of a one-token step."""

    @abstractmethod
    def step(self, feeds: Sequence[Feed]) -> Logits:
        """Reads the feeds, and returns logits of shape [kept positions, vocabulary] in the order of the feeds.

        The logits are in host memory, so the device has finished. They are valid until the next step.
        """

    @abstractmethod
    def release(self, slot: int) -> None:
        """Frees the KV cache of the sequence in this slot, if there is one."""

    @abstractmethod
    def close(self) -> None: ...

    def copy(self, source: int, slot: int, length: int) -> None:
        """Copies the KV cache of the first `length` tokens of `source` into `slot`. Only needed if `rewinds`."""
        raise NotImplementedError

    def encode_tile(self, tile: Tile) -> Features:
        """Runs the vision encoder on one tile of a picture. It is called only on a backend that takes images."""
        raise NotImplementedError

    def prepare(self) -> None:
        """Does slow work that speeds later steps up, such as compiling. It runs on the decode thread, between runs."""
        return None

    def peak_device_memory(self) -> int | None:
        """Returns the most memory used since the last call, if the device has memory of its own."""
        return None

    def take_delays(self) -> list[str]:
        """Returns a notice for each thing that has held up the steps since the last call, such as compiling."""
        return []
