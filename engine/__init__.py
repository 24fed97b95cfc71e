"""Everything that works without a screen."""

from collections.abc import Iterable

from tokenpace.engine.core.devices import Registration, use_registry


def _backends() -> Iterable[Registration]:
    from tokenpace.engine.backends.registry import providers  # at the first target, not for `--help`

    return providers()


# A target, in the lowest layer, names devices that only the backends know.
use_registry(_backends)
