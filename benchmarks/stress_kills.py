"""The stress script's hard kills. Victims are forked with their imports done, and run the tests' tiny model."""

import contextlib
import importlib
import json
import multiprocessing
import os
import random
import signal
import sqlite3
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

import httpx
import psutil

from benchmarks.stress_server import public_server
from tokenpace import Batch, Engine, Request, Settings
from tokenpace.engine.backends.openvino.exports import MODEL_BIN, MODEL_XML
from tokenpace.engine.core.child import kill_with_children
from tokenpace.engine.models.store import MANIFEST

PRELOADED = [
    *(__name__, "alembic.command", "tokenpace.engine.backends.pytorch.model"),
    "transformers.models.llama.modeling_llama",
]
# A journal starts with this only while its commit is changing the database itself.
HOT_JOURNAL = bytes.fromhex("d9d505f920a163d7")
CONVERSION_STEPS = ("config.json", "tokenizer.json", MODEL_BIN, MODEL_XML, MANIFEST)
PATIENCE_S = 300
STUDY_ROWS_PER_KILL = 64  # more than a victim lives to write
TRIES = 5  # for each kill that must land


class Kills:
    def __init__(self, home: Path, chance: random.Random) -> None:
        self._home, self._chance, self._model = home, chance, home / "tiny"
        self._finished: set[str] = set()
        self._forks = multiprocessing.get_context("forkserver")
        self._forks.set_forkserver_preload(PRELOADED)
        with self._victim(_make_model) as (_, reports):
            reports.recv()

    def in_writes(self, wanted: int) -> list[str]:
        faults: list[str] = []
        landed = tries = 0
        while landed < wanted and tries < wanted * TRIES:
            tries += 1
            place = {"TOKENPACE_HOME": str(self._home), "TOKENPACE_BUCKET": str(self._home) if landed % 2 else ""}
            with self._victim(_generate, place) as (pid, reports):
                self._finished |= {reports.recv() for _ in range(self._chance.randint(1, 4))}
                _stop_when(pid, self._committing, lambda: self._chance.uniform(0, 0.001))
            landed += self._committing()
            with mock.patch.dict(os.environ, place):  # the journal is met with the victim's own settings
                if landed == wanted:  # and the last one by the real server
                    faults += self._app_starts("cpu")
                faults += self._check(f"write kill {tries}")
        print(f"{tries} kills, {landed} of them inside a commit; {len(self._finished)} runs reported finished")
        return faults + ([f"Only {landed} kills landed in a write"] if landed < wanted else [])

    def in_conversions(self, wanted: int) -> list[str]:
        faults: list[str] = []
        landed: Counter[str] = Counter()
        tries = 0
        while landed.total() < wanted and tries < wanted * TRIES:
            step, old = CONVERSION_STEPS[tries % len(CONVERSION_STEPS)], self._half_made("*")
            tries += 1
            with self._victim(_convert) as (pid, reports):
                _stop_when(pid, lambda: bool(self._half_made(step) - old) or reports.poll())  # noqa: B023
            with Engine(self._home) as engine:
                made = engine.models.stored(f"{self._model}@openvino/fp16")
                if self._half_made(step) - old:
                    landed[step] += 1
                    faults += [f"Killed at {step}, yet {each.name} is taken for a model" for each in made]
                for each in made:
                    engine.models.remove(each)
            faults += self._check(f"conversion kill {tries}")
        if wanted:
            faults += self._app_starts("openvino/fp16") + self._check("the retry")
            faults += ["The retry left half-made files"] if self._half_made("*") else []
        print(f"{tries} kills, {landed.total()} of them inside a conversion, once these had appeared: {dict(landed)}")
        return faults + ([f"Only {landed.total()} kills landed in a conversion"] if landed.total() < wanted else [])

    def in_studies(self, wanted: int) -> list[str]:
        """One batch is killed again and again, and each time found and resumed by its id alone."""
        if not wanted:
            return []
        faults: list[str] = []
        prompts = [f"Prompt {number}" for number in range((wanted + 1) * STUDY_ROWS_PER_KILL)]
        output, study_id = self._home / "killed.jsonl", None
        batch = Batch(target=f"{self._model}@cpu", prompts=prompts, output=output, settings=Settings(max_tokens=2))
        with Engine(self._home) as engine:
            for kill in range(1, wanted + 1):
                with self._victim(_run_study, study_id or batch) as (_, reports):
                    for _ in range(self._chance.randint(1, 12)):
                        reports.recv()
                    study_id = engine.studies.list(limit=1)[0].id
                    if engine.studies.status(study_id).ended:
                        faults.append(f"Before study kill {kill}, the running study was taken for ended")
                    time.sleep(self._chance.uniform(0, 0.02))
                if (state := engine.studies.status(study_id).state) != "interrupted":
                    return [*faults, f"After study kill {kill}, the study is {state}"]
            assert study_id
            (study := engine.studies.resume(study_id)).result()
            listed = [item.content["context"] for item in study.items.each()]
        written = [json.loads(line)["context"] for line in output.read_text(encoding="utf-8").splitlines()]
        print(f"{wanted} kills of one batch of {len(prompts)}; {len(written)} results written, {len(listed)} listed")
        faults += ["The batch's output is not its prompts, each once and in order"] if written != prompts else []
        return faults + (["The study does not list every row"] if listed != prompts else [])

    @contextlib.contextmanager
    def _victim(self, work: Callable[..., None], *arguments: object) -> Iterator[tuple[int, Connection]]:
        reports, sender = self._forks.Pipe(duplex=False)
        process = self._forks.Process(target=work, args=(self._home, self._model, sender, *arguments))
        process.start()
        sender.close()
        try:
            yield process.pid or 0, reports
        finally:
            kill_with_children(process.pid or 0)  # the exporter too, as when a container ends
            process.join()
            with reports, contextlib.suppress(EOFError):
                while run_id := reports.recv():
                    self._finished.add(run_id)

    def _committing(self) -> bool:
        with contextlib.suppress(FileNotFoundError), (self._home / "tokenpace.db-journal").open("rb") as journal:
            return journal.read(len(HOT_JOURNAL)) == HOT_JOURNAL
        return False

    def _half_made(self, name: str) -> set[Path]:
        walk = os.walk(self._home / "models/.scratch")  # unlike glob, it lets folders vanish
        return {path for folder, _, files in walk for file in files if (path := Path(folder, file)).match(name)}

    def _check(self, after: str) -> list[str]:
        with mock.patch.dict(os.environ, TOKENPACE_HOME=str(self._home)), Engine() as engine:
            lost = len(self._finished) - len(engine.history.find(self._finished))
        with contextlib.closing(sqlite3.connect(self._home / "tokenpace.db")) as connection:
            (state,) = connection.execute("PRAGMA integrity_check").fetchone()
        sound = not lost and state == "ok" and not list(self._home.glob("*damaged*"))
        return [] if sound else [f"After {after}: {lost} runs lost; integrity {state}; {engine.storage.notice}"]

    def _app_starts(self, device: str) -> list[str]:
        with public_server(self._home, f"{self._model}@{device}") as server:
            body = {"model": server.model, "prompt": "Hello", "max_tokens": 4}
            with httpx.Client(base_url=server.url, timeout=PATIENCE_S, trust_env=False) as http:
                answers = [http.get("/"), http.post("/v1/completions", json=body)]
        failed = [each for each in answers if each.is_error or "was not stored" in each.text]
        return [f"After the kills, {each.url.path} gave {each.text[:300]}" for each in failed]


def _stop_when(pid: int, now: Callable[[], bool], delay_s: Callable[[], float] = lambda: 0) -> None:
    """Freezes the process at a moment when `now` holds, since that may last less than a millisecond."""
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline:
        if now():
            time.sleep(delay_s())
            family = [parent := psutil.Process(pid), *parent.children(recursive=True)]
            _signal(family, signal.SIGSTOP)
            time.sleep(0.01)
            if now():
                return
            _signal(family, signal.SIGCONT)
        time.sleep(0.0002)
    raise SystemExit("The moment for a kill never came.")


def _signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _hush() -> None:
    from tqdm import tqdm
    from transformers.utils import logging

    warnings.simplefilter("ignore")
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a kill would leave behind


def _make_model(home: Path, model: Path, reports: Connection) -> None:
    _hush()
    importlib.import_module("tests.support.tiny").save_model(model)
    reports.send(None)


def _generate(home: Path, model: Path, reports: Connection, place: dict[str, str]) -> None:
    _hush()
    os.environ.update(place)
    request = Request(target=f"{model}@cpu", prompt="Hello " * 50, threads=1, settings=Settings(max_tokens=2))
    with Engine() as engine:
        while True:
            reports.send(engine.generate(request).id)


def _run_study(home: Path, model: Path, reports: Connection, study: Batch | str) -> None:
    _hush()
    engine = Engine(home)
    engine.watchers.append(lambda run: reports.send(run.id))
    (engine.studies.resume(study) if isinstance(study, str) else engine.studies.start(study)).result()


def _convert(home: Path, model: Path, reports: Connection) -> None:
    _hush()
    with Engine(home) as engine:
        list(engine.models.convert(f"{model}@openvino/fp16"))
    reports.send(None)
    signal.pause()
