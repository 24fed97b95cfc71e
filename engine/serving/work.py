"""The unit of work that a scheduler runs."""

from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, Literal

from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import Target
from tokenpace.engine.models.placer import Placed
from tokenpace.engine.serving.group import SequenceGroup
from tokenpace.engine.serving.pool import ModelKey, keys_of

Stages = Generator[list[SequenceGroup] | None, None, Any]
"""A generator that runs on the scheduler's thread, and whose return value is the work's result.

The scheduler decodes each yielded list of groups to its end. Yielding None means waiting for a background task.
"""
Obstacle = Literal["own load", "loader", "room"]
"""Work can wait for its own model, for the loader to finish something else, or for running work to make room."""


@dataclass(eq=False)
class ModelRequest:
    """A model that the scheduler loads before it starts some work, and how that load went."""

    job: Job
    placed: Placed
    serves: bool = False
    """True if a person or a program wants the model, and False if only a study does."""
    load_s: float = 0.0
    error: BaseException | None = None


@dataclass(eq=False)
class Work:
    stages: Stages
    activity: str
    """Names this work to whoever queues behind it: "a comparison" gives "Waiting for a comparison"."""
    models: list[ModelRequest] = field(default_factory=list)
    shared: bool = False
    """The work may run beside other shared work. Otherwise it runs alone on the device."""
    sequences: int = 0
    kv_cache_bytes: int = 0
    """An estimate of the KV cache of all its sequences at their full length."""
    blocked_by: Callable[[Target], bool] | None = None
    """The work waits until nothing before it, and nothing that is running, needs a target that this matches."""
    needs_loader: bool = False
    """The work starts only while no model is loading."""
    future: "Future[Any]" = field(default_factory=Future)
    callbacks: SimpleQueue[Callable[[], None] | None] = field(default_factory=SimpleQueue)
    """Functions that the scheduler hands to the request's thread, since the scheduler must never wait for a disk."""
    groups: list[SequenceGroup] = field(default_factory=list)
    obstacle: Obstacle | None = None
    started_at: float | None = None

    @property
    def keys(self) -> set[ModelKey]:
        return {key for wanted in self.models for key in keys_of(wanted.placed)}

    @property
    def targets(self) -> list[Target]:
        return [ready.files.target for wanted in self.models for ready, _ in wanted.placed.needs]

    @property
    def decoding(self) -> int:
        """The number of this work's replies that have not ended."""
        return sum(len(group.sequences) for group in self.groups)

    def mark_contended(self) -> None:
        for group in self.groups:
            group.contended = True


def as_stages(function: Callable[[], Any]) -> Stages:
    """Wraps work that decodes nothing, such as scoring or unloading."""
    yield from ()
    return function()


def unloading(function: Callable[[], Any], blocked_by: Callable[[Target], bool] | None = None) -> Work:
    """Returns work that unloads models while replies go on."""
    return Work(as_stages(function), "a model to be unloaded", shared=True, blocked_by=blocked_by, needs_loader=True)
