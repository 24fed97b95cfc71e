"""What `auto` takes once a model has been measured: the fastest option that loses no more than int8 does."""

import logging
from collections.abc import Sequence

from tokenpace.engine.core.appearance import placement_name
from tokenpace.engine.core.errors import InputError, ModelError
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import count
from tokenpace.engine.models.placement import choose
from tokenpace.engine.models.placer import Placer
from tokenpace.engine.studies.advice.judgement import fastest
from tokenpace.engine.studies.advice.options import Prospect
from tokenpace.engine.studies.advice.shortlist import faithful

log = logging.getLogger(__name__)


def settle_auto(placer: Placer, kin: Sequence[Prospect]) -> Prospect | None:
    """Keeps the choice for one model. It changes nothing unless what `auto` takes now was timed too, undisturbed."""
    source = kin[0].source
    try:
        now = choose(Target(source.name), placer.options(source)).target
    except (InputError, ModelError):
        log.info("auto has no option for %s", source.name, exc_info=True)
        return None
    timed = [prospect for prospect in kin if prospect.speed and not prospect.ruled_out]
    current = next((prospect for prospect in timed if prospect.target == now), None)
    rivals = [prospect for prospect in faithful(timed) if prospect.stored and not prospect.glanced]
    if current is None or not rivals or any(prospect.disturbed for prospect in timed):
        return None
    best, _ = fastest(rivals)
    if current in rivals and not _beats(best, current):
        best = current
    if len(timed) == 1 and not best.threads:  # nothing was compared
        return None
    placer.recommend(source, best.target, best.threads, _reason(best, timed))
    return best


def _beats(one: Prospect, other: Prospect) -> bool:
    return bool(one.best_speed and other.best_speed and one.best_speed.clearly_faster(other.best_speed))


def _reason(best: Prospect, timed: Sequence[Prospect]) -> str:
    threads = f" with {count(best.threads, 'thread')}" if best.threads else ""
    name = placement_name(best.target.device, best.target.precision) + threads
    if len(timed) == 1:
        return f"The advisor timed {name} as faster than with other thread counts."
    found = f"none that loses as little as int8 is clearly faster than {name}"
    return f"The advisor timed {len(timed)} options here, and {found}."
