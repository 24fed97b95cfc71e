"""Stores finished runs, and holds what all runs of one engine share: its clock, session and machine."""

import logging
import uuid
from collections.abc import Callable
from functools import cached_property
from typing import Any

from tokenpace.engine.core.errors import StorageError
from tokenpace.engine.core.machine import describe_machine, library_versions
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.policy import RunPolicy
from tokenpace.engine.core.run import Run

log = logging.getLogger(__name__)

NOT_STORED = "not_stored"


class Recorder:
    def __init__(self, save: Callable[[Run], object], clock: Callable[[], float]) -> None:
        self.clock = clock
        self.session = uuid.uuid4().hex[:12]
        self.watchers: list[Callable[[Run], None]] = []
        """These functions are called with each run before it is stored."""
        self._save = save

    @cached_property
    def provenance(self) -> tuple[dict[str, Any], dict[str, str]]:
        """The description of this machine, and the versions of the libraries."""
        return describe_machine(), library_versions()

    def store(self, run: Run, policy: RunPolicy) -> None:
        log.debug("Run %s of %s: %d tokens, %s", run.id, run.target, run.completion_tokens, run.finish_reason)
        if not policy.recorded:
            return
        for watcher in self.watchers:
            watcher(run)
        if not policy.stored:
            return
        try:
            self._save(run)
        except StorageError as error:
            log.info("Run %s was not stored", run.id, exc_info=True)
            run.warnings.append(Notice(f"This run was not stored. {error}", NOT_STORED, severity="serious"))
