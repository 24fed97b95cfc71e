"""The engine: models, generation, studies and history, with no user interface."""

from collections.abc import Iterable

from tokenpace.engine.core.devices import Registration, use_registry


def _backends() -> Iterable[Registration]:
    from tokenpace.engine.backends.registry import providers  # imported when a target is first parsed, not for `--help`

    return providers()


# Target parsing in core/ needs the backends' device names, but core/ may not import the backends.
use_registry(_backends)
