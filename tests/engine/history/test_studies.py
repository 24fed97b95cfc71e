"""A study is a stored job: in every place where history can be kept."""

import math
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
from pydantic import BaseModel

from tests.support.timing import no_memory_child
from tokenpace import (
    Batch,
    Benchmark,
    ComparisonRequest,
    Engine,
    EvalRequest,
    InputError,
    ModelError,
    Progress,
    QualityRequest,
    Request,
    Settings,
    StorageError,
)
from tokenpace.engine.core.units import format_duration
from tokenpace.engine.history.database import Database
from tokenpace.engine.history.study_items import StudyItem, StudyItems
from tokenpace.engine.studies import kinds
from tokenpace.engine.studies.batch.output import read_rows
from tokenpace.engine.studies.kind import StudyKind
from tokenpace.engine.studies.studies import Scope
from tokenpace.engine.studies.supervisor import Estimate

AWKWARD = "'); DROP TABLE studies; -- \0 今天 %_ \udcff"
ON_DISK = pytest.mark.places("disk")
SHARED = pytest.mark.places("disk", "postgres")


class Counting(BaseModel):
    to: int = 3
    pause_at: int | None = None
    fails: bool = False
    file: Path | None = None


@dataclass(frozen=True)
class Counted:
    reached: int
    attempts: int = 1
    text: str = AWKWARD
    figure: float = math.inf


@pytest.fixture(autouse=True)
def pause(monkeypatch):
    """Registers a kind that counts. The first event is set when it pauses, and the second lets it go on."""
    paused, go_on = threading.Event(), threading.Event()

    def prepare(request, context):
        if request.to < 0:
            raise InputError("Count upwards.")
        earlier = context.earlier or Counted(0, attempts=0)

        def work():
            for number in range(earlier.reached + 1, request.to + 1):
                context.items.put(StudyItem(number, 0, {"n": number}, key=f"k{number}", mark="odd" * (number % 2)))
                context.publish(Counted(number, earlier.attempts + 1))
                context.job.report("count", f"At {number}", number / request.to)
                while number == request.pause_at and not go_on.wait(0.01):
                    paused.set()
                    context.job.check_cancelled()
            if request.fails:
                raise ModelError("It broke.")

        return work

    kind = StudyKind("count", Counting, Counted, "a count", lambda r: AWKWARD, lambda r: str(r.reached), prepare)
    monkeypatch.setattr("tokenpace.engine.engine.KINDS", [*kinds.KINDS, kind])
    monkeypatch.setattr("tokenpace.engine.studies.supervisor.SAVE_EVERY_S", 0.05)
    monkeypatch.setattr("tokenpace.engine.studies.study.LOOK_EVERY_S", 0.02)
    return paused, go_on


def disk_is_full(*arguments, **options):
    raise StorageError("The disk is full.")


def until(study, condition):
    return next(status for status in study.watch(0.01) if condition(status))


def test_a_finished_study_reopens_after_a_restart_with_its_form():
    with Engine() as engine:
        study = engine.studies.start(Counting(), form={"box": AWKWARD})
        assert study.result() == Counted(3)
    with Engine() as engine:
        again = engine.studies.open(study.id)
        assert (again.request, again.form, again.result()) == (Counting(), {"box": AWKWARD}, Counted(3))
        (status,) = engine.studies.list()
        assert (status.id, status.state, status.outcome, status.resumable) == (study.id, "done", "3", False)
        assert [item.content for item in again.items.each()] == [{"n": 1}, {"n": 2}, {"n": 3}]
        assert engine.studies.list(["bench"]) == engine.studies.list(outcome="2") == engine.studies.list(offset=1) == []
        with pytest.raises(InputError, match="nothing to resume"):
            engine.studies.resume(study.id)
        assert engine.studies.resume(study.id, Counting(to=5)).result() == Counted(5, attempts=2)


def test_closing_interrupts_and_a_later_engine_resumes(pause, tmp_path):
    (upload := tmp_path / "upload.txt").write_text("one")
    with Engine() as engine:
        study = engine.studies.start(Counting(pause_at=2, file=upload), keep_files=True)
        assert pause[0].wait(60)
    upload.unlink()
    with Engine() as engine:
        assert engine.studies.status(study.id).state == "interrupted"
        resumed = engine.studies.resume(study.id)
        assert resumed.result() == Counted(3, attempts=2)
        assert resumed.request.file.read_text() == "one"
        engine.studies.delete(study.id)
        assert not resumed.request.file.exists()
        assert (engine.studies.list(), resumed.items.count()) == ([], 0)


@ON_DISK
def test_it_goes_on_unwatched_and_a_late_watcher_sees_the_result_so_far(engine, pause):
    study_id = engine.studies.start(Counting(pause_at=2)).id
    assert pause[0].wait(60)
    late = engine.studies.open(study_id)
    assert (late.latest, late.status.state, late.status.progress.message) == (Counted(2), "running", "At 2")
    assert late.items.count() == 2
    with pytest.raises(InputError, match="still running"):
        engine.studies.resume(study_id)
    with ThreadPoolExecutor(4) as pool:
        watchers = [pool.submit(list, engine.studies.open(study_id).watch()) for _ in range(4)]
        pause[1].set()
    assert {watcher.result()[-1].state for watcher in watchers} == {"done"}


@ON_DISK
def test_a_refused_request_stores_nothing_and_a_failure_is_kept(engine, tmp_path):
    (upload := tmp_path / "upload.txt").write_text("one")
    with pytest.raises(InputError, match="upwards"):
        engine.studies.start(Counting(to=-1, file=upload), keep_files=True)
    assert (engine.studies.list(), list(engine.home.glob("studies/*"))) == ([], [])
    with pytest.raises(InputError, match="must be JSON"):
        engine.studies.start(Counting(), form={"file": upload})
    study = engine.studies.start(Counting(fails=True))
    for handle in (lambda: study, lambda: engine.studies.open(study.id)):
        with pytest.raises(ModelError, match="It broke"):
            handle().result()
        assert (handle().status.error, handle().latest) == ("It broke.", Counted(3))


@pytest.mark.slow
@SHARED
def test_another_engine_watches_and_cancels_a_running_study(engine, pause, monkeypatch):
    monkeypatch.setattr("tokenpace.engine.studies.supervisor.SILENCE_S", 0)  # here the lock decides
    study = engine.studies.start(Counting(pause_at=2))
    with Engine() as other:
        theirs = other.studies.open(study.id)
        assert until(theirs, lambda status: theirs.latest == Counted(2)).state == "running"
        with pytest.raises(InputError, match="still running"):
            other.studies.resume(study.id)
        theirs.cancel()
        assert theirs.result() == study.result() == Counted(2)
        assert theirs.status.state == "cancelled"


@pytest.mark.places("postgres")
def test_a_replica_is_alive_until_it_has_been_silent_for_long(engine, pause, monkeypatch, tmp_path):
    monkeypatch.setattr("tokenpace.engine.studies.supervisor.SAVE_EVERY_S", 3600)
    study = engine.studies.start(Counting(pause_at=2))
    assert pause[0].wait(60)
    monkeypatch.setenv("TOKENPACE_HOME", str(tmp_path / "elsewhere"))
    with Engine() as replica:
        assert not replica.studies.status(study.id).ended
        monkeypatch.setattr("tokenpace.engine.studies.supervisor.SILENCE_S", 0)
        assert replica.studies.status(study.id).state == "interrupted"
        assert replica.studies.resume(study.id, Counting(to=9)).result().reached == 9
        pause[1].set()
        study.result()
        assert replica.studies.open(study.id).latest.reached == 9  # the silent one wrote over nothing


@pytest.mark.slow
@ON_DISK
def test_a_killed_process_leaves_its_batch_interrupted_and_it_resumes(engine, llama):
    program = f"""
import os
from tokenpace import Progress, ComparisonRequest, EvalRequest, Request, Batch, Engine, Settings
engine = Engine()
engine.watchers.append(lambda run: "p4" in run.prompt and os._exit(0))
prompts = [f"p{{n}}" for n in range(6)]
settings = Settings(max_tokens=2, ignore_eos=True)
engine.batch(Batch(target={f"{llama}@cpu"!r}, prompts=prompts, output="out.csv", batch_size=2, settings=settings))
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    (status,) = engine.studies.list()
    assert (status.kind, status.state) == ("batch", "interrupted")
    killed = engine.studies.open(status.id)
    assert (status.outcome, killed.latest.done, killed.items.count()) == ("4 of 6", 4, 4)
    study = engine.studies.resume(status.id)
    assert (study.result().resumed, study.result().done) == (4, 6)
    assert [item.content["context"] for item in study.items.each()] == [f"p{n}" for n in range(6)]
    assert [row["context"] for row in read_rows(Path("out.csv"))] == [f"p{n}" for n in range(6)]
    assert {item.content["length"] for item in study.items.each()} == {2}


def test_only_its_owner_has_a_study(engine):
    ann, bob = (engine.studies.within(Scope(owner)) for owner in ("ann", "bob"))
    study = ann.start(Counting())
    study.result()
    for stranger in (bob, engine.studies):
        assert stranger.list() == []
        for act in (stranger.open, stranger.status, stranger.resume, stranger.delete):
            with pytest.raises(InputError, match="no such result"):
                act(study.id)
    with pytest.raises(InputError, match="no such result"):
        ann.open(AWKWARD)
    newer = bob.start(Counting())
    newer.result()
    engine.studies.trim_visitors(1)
    assert (ann.list(), bob.latest("count").id) == ([], newer.id)


@SHARED
def test_of_several_that_amend_at_once_one_counts(engine):
    def claim(result):
        if result.text != AWKWARD:
            raise InputError("Taken.")
        return Counted(result.reached, text="mine")

    study = engine.studies.start(Counting())
    study.result()
    with Engine() as other, ThreadPoolExecutor(4) as pool:
        tries = [pool.submit(each.studies.amend, study.id, claim) for each in (engine, other) * 2]
        assert [type(each.exception()) for each in tries].count(InputError) == 3
    assert engine.studies.open(study.id).latest.text == "mine"


def test_items_are_paged_filtered_and_reused_by_their_owner(engine):
    study = engine.studies.start(Counting(to=5))
    study.result()
    writer = StudyItems(engine._database, study.id, None)
    for row, mark in [(1, "odd"), (2, "odd"), (4, "stale"), (4, "")]:
        writer.put(StudyItem(row, 1, {"text": AWKWARD}, mark=mark))
    assert writer.find(["k2", "unknown"], own=True) == {"k2": {"n": 2}}
    assert StudyItems(engine._database, "new", "ann").find(["k2"], own=False) == {}
    items = study.items
    assert [[item.column for item in row] for row in items.page(1, 2)] == [[0, 1], [0]]
    assert [row[0].row for row in items.page(0, 9, marks=["odd"])] == [1, 2, 3, 5]
    assert [row[0].row for row in items.page(0, 9, differing=True)] == [2]
    assert (items.count(), items.count(marks=["odd"]), items.count(differing=True)) == (5, 4, 1)
    assert items.page(2**70, 2**70) == []
    (third,), (_, fourth) = items.page(2, 2)
    assert (third.column, fourth.content) == (0, {"text": AWKWARD})


@ON_DISK
def test_a_failing_database_loses_no_study_and_gets_it_later(engine, monkeypatch):
    with monkeypatch.context() as outage:
        outage.setattr(Database, "transaction", disk_is_full)
        study = engine.studies.start(Counting(), form={"box": 1})
        assert study.result() == Counted(3)
        assert "not saved yet" in engine.studies.list()[0].unsaved
        study = engine.studies.resume(study.id, Counting(to=4))
        assert study.result() == engine.studies.open(study.id).latest == Counted(4, attempts=2)
    while study.status.unsaved:
        threading.Event().wait(0.01)
    with Engine() as other:
        saved = other.studies.open(study.id)
        assert (saved.latest, saved.form, saved.items.count()) == (Counted(4, attempts=2), {"box": 1}, 4)


@pytest.mark.slow
@ON_DISK
def test_each_kind_reads_back_what_it_found(engine, script, llama, monkeypatch):
    no_memory_child(monkeypatch)
    target = f"{llama}@cpu"
    requests = [
        Batch(target=target, prompts=["a", {"prompt": "b"}, 7], settings=Settings(logit_bias={5: 1.0})),
        Benchmark(targets=[target], workloads=["8x4"], repeats=2),
        EvalRequest(targets=target, cases=[{"prompt": "a", "expected": "b"}] * 2, max_memory="9GB"),
        ComparisonRequest(requests=[Request(target=target, prompt="Hi")] * 2),
        QualityRequest(target=target, reference=f"{target}/bf16", prompts=["Hello"], max_tokens=4),
    ]
    for request in requests:
        study = engine.studies.start(request)
        result, reopened = study.result(), engine.studies.open(study.id)
        assert reopened.latest is not result
        assert (reopened.request, reopened.result()) == (request, result)


@ON_DISK
def test_an_evaluation_outlives_a_failing_database_and_a_check_that_cannot_be_stored(
    engine, script, llama, monkeypatch
):
    no_memory_child(monkeypatch)
    request = EvalRequest(targets=f"{llama}@cpu", cases=[{"prompt": "a", "expected": "b"}], check=lambda *_: True)
    (row,) = (report := engine.evaluate(request)).rows
    assert [(case.reply, case.passed) for case in row.cases] == [(script.reply, True)]
    assert engine.studies.open(report.id).request is None
    monkeypatch.setattr(Database, "transaction", disk_is_full)
    report = engine.evaluate(request)
    assert [(case.reply, case.passed) for case in report.rows[0].cases] == [(script.reply, True)]


@ON_DISK
def test_whoever_waits_for_a_measurement_is_told_which_and_how_long(engine, script, llama, monkeypatch):
    no_memory_child(monkeypatch)
    monkeypatch.setattr("tokenpace.engine.studies.supervisor._MIN_WATCHED_S", 0)
    reached, go_on = threading.Event(), threading.Event()

    def pause_after_a_repeat(position):
        if script.steps > 12:
            reached.set()
            go_on.wait(60)

    script.before_step = pause_after_a_repeat
    benchmark = Benchmark(targets=f"{llama}@cpu", workloads="8x4", repeats=9)
    first = engine.studies.start(benchmark)
    assert reached.wait(60)
    second = engine.studies.start(benchmark)
    status = until(second, lambda status: status.progress)
    first.cancel(), second.cancel(), go_on.set()
    assert status.state == "waiting"
    assert re.fullmatch(r"Waiting for a benchmark to end · about .+ left", status.progress.message)


@ON_DISK
def test_the_time_left_follows_the_pace_of_the_stage():
    now = [0.0]
    estimate = Estimate(lambda: now[0])

    def said(at, stage, fraction):
        now[0] = at
        return estimate.added_to(Progress(stage, "Working", fraction)).message

    assert said(0, "download", 0.1) == said(50, "download", 0.9) == said(60, "batch", 0.5) == "Working"
    assert said(70, "batch", 0.6) == f"Working · about {format_duration(40)} left"
    assert said(80, "score", 0.7) == "Working"
