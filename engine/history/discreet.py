"""Logging a failure of the storage without what it was storing."""

import logging
import traceback


def log_without_message(logger: logging.Logger, what: str, error: BaseException) -> None:
    """The traceback of an error whose message can quote a prompt or a password."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.info("%s\nTraceback (most recent call last):\n%s%s", what, frames, type(error).__name__)
