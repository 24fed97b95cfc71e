"""Makes and stores runs, and holds what all runs of one engine share: its clock, session and machine."""

import logging
import uuid
from collections.abc import Callable
from functools import cached_property
from typing import Any

from tokenpace.engine.core.errors import StorageError
from tokenpace.engine.core.events import Event, Finished
from tokenpace.engine.core.machine import describe_machine, library_versions
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.policy import RunPolicy
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.run import Run, Runtime
from tokenpace.engine.core.stream import Job

log = logging.getLogger(__name__)

NOT_STORED = "not_stored"
_WITHOUT_A_LOCAL_MODEL = {
    **dict.fromkeys(["revision", "tokenizer", "load_s", "peak_memory_bytes", "model_memory_bytes", "model_disk_bytes"]),
    **dict.fromkeys(["token_ids", "prompt_token_ids", "token_times_s"], ()),
    "forced_tokens": 0,
    "cold": False,
    "batch_size": 1,
}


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

    def run_maker(self, policy: RunPolicy) -> Callable[..., Run]:
        """Returns a function that makes a request's run. The fields that only a local model has may be left out."""
        # Reading the provenance is slow the first time, so it is not left to `make_run`, whose thread times the tokens.
        machine, versions = self.provenance

        def make_run(request: Request, runtime: Runtime, **fields: Any) -> Run:
            return Run(
                id=uuid.uuid4().hex,
                session=self.session,
                kind=policy.kind,
                workload=request.workload,
                owner=request.owner,
                runtime=runtime,
                machine=machine,
                versions=versions | ({"kernel": runtime.kernel} if runtime.kernel else {}),
                **_WITHOUT_A_LOCAL_MODEL | fields,
            )

        return make_run

    def emit(self, job: Job, policy: RunPolicy, event: Event) -> None:
        """Passes an event on to the job. If it ends a reply, the run is stored first."""
        if isinstance(event, Finished):
            self.store(event.run, policy)
        job.emit(event)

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
