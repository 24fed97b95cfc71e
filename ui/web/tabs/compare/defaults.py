"""The targets that the columns start with."""

import logging

from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.core.target import Target
from tokenpace.engine.studies.compare.comparison import MAX_COLUMNS
from tokenpace.ui.web.site import Site

log = logging.getLogger(__name__)


def named_targets(site: Site) -> list[Target]:
    """With no model looked up: those that the server was started with, over again if they are too few."""
    return ((site.targets or [site.default_target]) * MAX_COLUMNS)[:MAX_COLUMNS]


def default_targets(site: Site) -> list[Target]:
    """The named targets, then what is ready to load, then what needs no conversion. The first model comes first."""
    if site.public:
        return named_targets(site)
    models, first = site.engine.models, next((t for t in (*site.targets, site.default_target) if not t.remote), None)
    chosen, options = list(site.targets), {}
    try:
        if first:
            check = models.check(first.model)
            options = {option: option.target in check.stored for option in check.options}
            chosen = [check.choose(t.device, t.precision).target if t == first else t for t in chosen]
            options = {(own := check.choose(first.device, first.precision)): options[own]} | options
        others = [pair for model in models.known() for pair in models.ready(model).items() if pair[1]]
    except TokenpaceError:  # each picker reports it
        log.info("The default targets could not be looked up", exc_info=True)
        return named_targets(site)
    options |= dict(sorted(others, key=lambda pair: pair[0].memory_bytes or 0))
    usable = [option for option, ready in options.items() if not option.problem and (ready or not option.converts)]
    # Someone made each conversion on purpose, so those are the likeliest to be wanted.
    usable.sort(key=lambda option: (not options[option], not option.converts))
    found = list(dict.fromkeys([*chosen, *(option.target for option in usable)]))
    return (found * MAX_COLUMNS)[:MAX_COLUMNS] or named_targets(site)
