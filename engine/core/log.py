"""The debug log. Modules log to `logging.getLogger(__name__)`, and never a prompt, a reply or a key."""

import logging

from tokenpace.engine.core.environment import environment
from tokenpace.engine.core.errors import InputError

LEVELS = ("debug", "info", "warning", "error")
_HANDLER = "tokenpace-stderr"


def start_logging(verbose: bool = False) -> None:
    """Logs to standard error if `verbose` or TOKENPACE_LOG asks. A program's own logging set-up is left alone."""
    level = "debug" if verbose else (environment().log or "0").lower()
    level = {"1": "debug", "true": "debug", "false": "0"}.get(level, level)
    if level == "0":
        return
    if level not in LEVELS:
        raise InputError(f"TOKENPACE_LOG should be one of {', '.join(LEVELS)}, not {level[:80]!r}.")
    logger = logging.getLogger("tokenpace")
    if not any(handler.name == _HANDLER for handler in logger.handlers):
        handler = logging.StreamHandler()
        handler.name = _HANDLER
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(threadName)s %(name)s: %(message)s"))
        logger.addHandler(handler)
    elif not verbose:  # the flag has been read, and wins
        return
    logger.setLevel(level.upper())
