"""The one object that the page, the commands and programs all use."""

import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import platformdirs

from tokenpace.engine.core.data_folder import make_data_folder
from tokenpace.engine.core.devices import Device
from tokenpace.engine.core.environment import environment, start_logging
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.events import Finished
from tokenpace.engine.core.machine import total_memory, use_one_heap
from tokenpace.engine.core.policy import BATCH, GENERATE, RunPolicy
from tokenpace.engine.core.request import PromptSize, Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.stream import Job, Jobs, Stream
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import parse_size
from tokenpace.engine.grid.gateway import Gateway
from tokenpace.engine.history.backlog import Backlog
from tokenpace.engine.history.conversations import Conversations
from tokenpace.engine.history.database import FILE_NAME, Database, choose_storage
from tokenpace.engine.history.history import History
from tokenpace.engine.history.logins import Logins
from tokenpace.engine.history.retention import trim_visitors_history, trim_visitors_pictures
from tokenpace.engine.history.storage import SqliteStorage, StorageStatus
from tokenpace.engine.history.votes import Votes
from tokenpace.engine.measures.memory import Footprint, known_footprint
from tokenpace.engine.models.placer import Placer
from tokenpace.engine.presets import PresetStore
from tokenpace.engine.serving.counting import TokenCounter
from tokenpace.engine.serving.manager import ModelManager
from tokenpace.engine.serving.recorder import Recorder
from tokenpace.engine.serving.remote.endpoints import FoundServer
from tokenpace.engine.serving.router import Router, open_local_server
from tokenpace.engine.studies.advice.guide import ModelGuide
from tokenpace.engine.studies.advice.records import Advice, AdviceRequest
from tokenpace.engine.studies.advice.study import Advisor
from tokenpace.engine.studies.batch.records import Batch, BatchResult
from tokenpace.engine.studies.bench.records import Benchmark, BenchReport
from tokenpace.engine.studies.compare import blind
from tokenpace.engine.studies.compare.ranking import Standing, rank
from tokenpace.engine.studies.compare.records import ComparisonRequest, ComparisonResult
from tokenpace.engine.studies.evaluate.records import EvalReport, EvalRequest
from tokenpace.engine.studies.kinds import KINDS
from tokenpace.engine.studies.quality import QualityReport, QualityRequest
from tokenpace.engine.studies.studies import Scope, Studies
from tokenpace.engine.studies.study import Study
from tokenpace.engine.studies.supervisor import Supervisor
from tokenpace.engine.studies.tune.records import TuneReport, TuneRequest
from tokenpace.engine.tasks.encoders import EmbeddingRequest, Encoders
from tokenpace.engine.tasks.server import TaskServer
from tokenpace.engine.tasks.task import Tasks

log = logging.getLogger(__name__)
DEFAULT_BUDGET_SHARE = 0.8


class Engine:
    """Runs models and studies, and keeps their history. It is safe to share between threads.

    Use it in a `with` block, or call `close`, to free its models.
    """

    def __init__(
        self,
        home: str | os.PathLike[str] | None = None,
        *,
        memory_budget: int | str | None = None,
        trust_remote_code: bool = False,
        clock: Callable[[], float] = time.perf_counter,
        endpoints: Mapping[str, str] | None = None,
    ) -> None:
        start_logging()
        use_one_heap()
        folder = home or environment().home or platformdirs.user_data_dir("tokenpace", appauthor=False)
        self.home = Path(folder).expanduser().resolve()
        make_data_folder(self.home)
        self._jobs = Jobs()
        self._database = Database(SqliteStorage(self.home / FILE_NAME) if home else choose_storage(self.home))
        self.presets = PresetStore(self.home / "presets")
        self.history = self.shared_history = History(self._database)
        self.conversations = Conversations(self._database)
        self.votes = Votes(self._database)
        self.logins = Logins(self._database)
        self._backlog = Backlog(self._database, self.home)
        recorder = Recorder(self._backlog.add, clock)
        placer = Placer(self.home, self.presets, _budget_bytes(memory_budget), trust_remote_code)
        self._local = open_local_server(self.home, placer, self.presets, recorder)
        self.models = ModelManager(self._local, self._jobs)
        self.tasks = Tasks(self.home, self.models)
        self._encoders = Encoders(placer)
        task_server = partial(TaskServer, tasks=self.tasks, encoders=self._encoders)
        self.router = Router(self._local, self.home, endpoints or {}, task_server)
        self.guide = ModelGuide(placer, self.history)
        self._counter = TokenCounter(placer)
        self.session = recorder.session
        self.watchers = recorder.watchers
        self._supervisor = Supervisor(self.home)
        self._gateway = Gateway(self.home, self.router, self.models)
        self.studies = Studies(KINDS, self._gateway, self.history, self._database, self._supervisor, Scope())

    @property
    def storage(self) -> StorageStatus:
        """Where the history is kept, and any fault that it last had. Reading this does not query the database."""
        return self._database.status

    def stream(self, request: Request, *, policy: RunPolicy = GENERATE) -> Stream:
        """Yields Progress, then Started, Deltas and Finished; or raises, if the reply cannot start."""
        return self._jobs.start(lambda job: self.router.generate(job, [request], policy), raise_refusals=True)

    def stream_batch(self, requests: Sequence[Request], *, policy: RunPolicy = BATCH) -> Stream:
        """Decodes requests for one target together. Each ends with its own Finished or Refused."""
        requests = list(requests)
        if len({(request.target, request.tokenizer) for request in requests}) != 1:
            raise InputError("A batch needs at least one request, and all must name the same target and tokenizer.")
        return self._jobs.start(lambda job: self.router.generate(job, requests, policy))

    def generate(self, request: Request) -> Run:
        with self.stream(request) as stream:
            return next(event.run for event in stream if isinstance(event, Finished))

    def count_tokens(self, request: Request) -> PromptSize:
        """Counts a prompt's tokens, however long it is. Nothing is loaded or downloaded, so it may be an estimate."""
        self.router.check(request.target)
        return self._counter.count(Job(), request, self.presets.load())

    def stream_embeddings(self, request: EmbeddingRequest) -> Stream:
        """Yields Progress while the encoder is prepared, and then Embedded."""
        return self._jobs.start(lambda job: job.emit(self._encoders.embed(job, request)))

    def batch(self, batch: Batch) -> BatchResult:
        """Runs a batch to its end. Its records go to the output file, or into the result if there is none."""
        return self.studies.start(batch).result()

    def compare(self, requests: Sequence[Request], *, together: bool = False, mark_partings: bool = True) -> Stream:
        """Times two to four requests one by one. Each ends with Finished or Refused, and Parted events follow."""
        return self.studies.stream(ComparisonRequest(requests=requests, together=together, mark_partings=mark_partings))

    def vote(self, study_id: str, choice: int | str) -> Study[ComparisonResult]:
        """Ends a blind comparison. `choice` is a position in the shown order, "tie", "all bad" or "no vote"."""
        return blind.vote(self.studies, self.history, self.votes.add, study_id, choice)

    def inspect(self, run: Run) -> Stream:
        """Replays a run, and ends with a Finished that has its `choices`. Nothing is stored."""
        Target.parse_local(run.target)
        return self._jobs.start(lambda job: self._local.inspect(job, run))

    def branch(self, run: Run, position: int, token_id: int) -> Stream:
        """Starts a run that copies this one up to `position`, has `token_id` there, and then samples freely."""
        Target.parse_local(run.target)
        if not 0 <= position < run.completion_tokens or token_id < 0:
            raise InputError(f"Name a position from 0 to {run.completion_tokens - 1}, and a token id from 0 up.")
        forced = (*run.token_ids[:position], token_id)
        return self._jobs.start(lambda job: self._local.branch(job, run, forced), raise_refusals=True)

    def repeat(self, run: Run) -> Stream:
        """Starts a run with the same prompt, settings and seed, after a warm-up and with nothing reused."""
        return self._jobs.start(lambda job: self.router.repeat(job, run), raise_refusals=True)

    def quality(self, request: QualityRequest) -> QualityReport:
        return self.studies.start(request).result()

    def bench(self, benchmark: Benchmark) -> BenchReport:
        return self.studies.start(benchmark).result()

    def plan_advice(self, request: AdviceRequest) -> Advice:
        """Returns the advisor's candidates and what measuring them would take. Nothing is downloaded or measured."""
        return Advisor(self._gateway, request).advice()

    def advise(self, request: AdviceRequest) -> Advice:
        return self.studies.start(request).result()

    def evaluate(self, request: EvalRequest) -> EvalReport:
        """Runs an evaluation to its end, and returns the report with every row's cases."""
        study = self.studies.start(request)
        return study.result().with_cases(study.items)

    def tune(self, request: TuneRequest) -> TuneReport:
        """Runs a tuning to its end, saves the best method as a task, and returns the report with every row's cases."""
        return cast(TuneReport, self.evaluate(request))

    def ranking(self) -> list[Standing]:
        return rank(self.votes.list())

    def devices(self) -> list[Device]:
        return self._local.placer.devices()

    @property
    def endpoints(self) -> list[str]:
        """The names of the remote servers."""
        return list(self.router.endpoints)

    def remote_models(self, endpoint: str) -> list[str]:
        """Returns the names of an endpoint's models. A recent answer from its server is reused."""
        return self.router.models(endpoint)

    def find_servers(self) -> list[FoundServer]:
        """Looks for Ollama and LM Studio on this machine. Each that answers becomes an endpoint."""
        return self.router.find_servers()

    def footprint(self, target: str) -> Footprint:
        """Returns the measured or estimated memory of a process that runs only this target. Nothing is loaded."""
        return known_footprint(self._gateway, target)

    def own_sampling(self, target: str) -> dict[str, Any]:
        """Returns the model's generation_config.json, which fills in what a request leaves out, or {} if unknown."""
        parsed = self.router.check(target)
        return {} if parsed.remote or parsed.task else self.models.check(parsed.model).sampling

    def check_target(self, target: str) -> Target:
        """Parses a target, and refuses one whose device is unknown. It does not look the model up."""
        return self.router.check(target)

    def trim_visitors_history(self, kept_runs: int, kept_chats: int) -> None:
        """Deletes the oldest runs and chats of a public server's visitors, beyond `kept_runs` and `kept_chats`."""
        trim_visitors_history(self._database, kept_runs, kept_chats)

    def trim_visitors_pictures(self, kept_bytes: int, kept_bytes_each: int) -> None:
        """Deletes the runs, chats and ended studies that hold visitors' oldest pictures, beyond these sizes."""
        for owner, study_id in trim_visitors_pictures(self._database, kept_bytes, kept_bytes_each):
            if (theirs := self.studies.within(Scope(owner))).status(study_id).ended:
                theirs.delete(study_id)

    def stop(self) -> None:
        """Ends all work and takes no more. Replies keep their text, studies can be resumed, and both are stored."""
        self._supervisor.interrupt()  # first, or a study would see its replies stop and count as cancelled
        self._jobs.close()
        self._supervisor.close()

    def close(self) -> None:
        self.stop()
        self._backlog.close()
        self.router.close()
        self._encoders.close()
        self._database.storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _budget_bytes(budget: int | str | None) -> int:
    if budget is None:
        budget = environment().memory_budget or int(total_memory() * DEFAULT_BUDGET_SHARE)
    if isinstance(budget, str):
        try:
            return parse_size(budget)
        except InputError as error:
            raise InputError(f"Memory budget: {error}") from error
    if budget <= 0:
        raise InputError(f"The memory budget must be above zero, not {budget}.")
    return budget
