"""How a request runs, which depends on who waits for it: a person, a program or a measurement."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RunPolicy:
    """The rules under which a request runs. The defaults suit a measurement."""

    kind: str
    """The label that History shows for the run. No behaviour depends on it."""
    shared: bool = False
    """The request may be batched with others (continuous batching). Otherwise it runs alone on the device."""
    live: bool = False
    """Someone is waiting for the reply, so the prefix cache and speculative decoding are on by default."""
    remote_reuse: bool = False
    """A remote server may answer from its own prompt cache."""
    drops_turns: bool = False
    """A conversation too long for the context loses its oldest turns. Otherwise it is refused."""
    strict: bool = True
    """A setting that a remote server cannot take is refused. Otherwise it is left out, with a notice."""
    stored: bool = True
    """The run goes into History when it ends."""
    recorded: bool = True
    """The run is reported and counted. A task turns this off, because it records a run of its own instead."""
    streamed: bool = False
    """The reply is shown as it arrives, so a remote reply that breaks off keeps its text. Otherwise it is retried."""
    optional_settings: frozenset[str] = frozenset()
    """Settings that Tokenpace adds by itself. A remote server that rejects one runs without it, even if `strict`."""


_SEED = frozenset({"seed"})
STUDY_DEFAULTS = frozenset({"seed", "temperature", "ignore_eos"})
"""The settings that a study fills in by itself where the user has left them out."""


CHAT = RunPolicy("chat", shared=True, live=True, remote_reuse=True, drops_turns=True, strict=False, streamed=True)
GENERATE = RunPolicy("generate", shared=True, live=True, remote_reuse=True, streamed=True)
API = RunPolicy("api", shared=True, live=True, remote_reuse=True, streamed=True)

COMPARE = RunPolicy("compare", streamed=True, optional_settings=_SEED)
BLIND = RunPolicy("blind", stored=False, streamed=True, optional_settings=_SEED)
"""History would give away which target wrote a reply, so the comparison keeps its runs until the vote."""
BRANCH = RunPolicy("branch")
REPEAT = RunPolicy("repeat", streamed=True)

BATCH = RunPolicy("batch", remote_reuse=True)
EVALUATE = RunPolicy("evaluate", remote_reuse=True)
JUDGE = RunPolicy("judge", remote_reuse=True, stored=False, optional_settings=frozenset({"temperature", "json_schema"}))
BENCH = RunPolicy("bench", optional_settings=STUDY_DEFAULTS)
LOAD = RunPolicy("load", shared=True, optional_settings=STUDY_DEFAULTS)
QUALITY = RunPolicy("quality")
WARM_UP = RunPolicy("warm-up", optional_settings=STUDY_DEFAULTS)
