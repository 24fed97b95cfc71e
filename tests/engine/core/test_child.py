import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.support import ROOT, wait_until
from tokenpace import Cancelled, InputError, ModelError
from tokenpace.engine.core.child import ChildCrashed, ChildFailed, ChildTimedOut, run_in_child
from tokenpace.engine.core.stream import Job

pytestmark = pytest.mark.slow

WORK = """
import os, subprocess, sys, time
from tokenpace.engine.core.errors import InputError

def double(report, number):
    print("A library's noise")
    report("half", 0.5, loss=1.5)
    return [2 * number, os.environ["COLOUR"]]

def refuse(report):
    raise InputError("No.", "too_few", field="cases")

def fail(report):
    1 / 0

def crash(report):
    print("Last words", flush=True)
    os._exit(7)

def linger(report):
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
    report("lingering")
    time.sleep(60)
"""


@pytest.fixture(autouse=True)
def work_module(tmp_path, monkeypatch):
    (tmp_path / "work.py").write_text(WORK)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(ROOT)]))


def is_gone(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def test_the_result_the_progress_and_the_data_come_back():
    job, data = Job(), []
    options = {"variables": {"COLOUR": "red"}, "on_data": data.append}
    assert run_in_child(job, "train", "work:double", {"number": 4}, "A: ", **options) == [8, "red"]
    assert data == [{"loss": 1.5}]
    assert job.outbox.get().message == "A: half"


def test_each_kind_of_failure_has_its_own_error():
    with pytest.raises(InputError) as refusal:
        run_in_child(Job(), "train", "work:refuse", {})
    assert (refusal.value.code, refusal.value.field) == ("too_few", "cases")
    with pytest.raises(ChildFailed, match="ZeroDivisionError"):
        run_in_child(Job(), "train", "work:fail", {})
    with pytest.raises(ChildCrashed, match=r"status 7.*Last words"):
        run_in_child(Job(), "train", "work:crash", {})
    with pytest.raises(ChildTimedOut):
        run_in_child(Job(), "train", "work:linger", {}, time_cap_s=0)
    with pytest.raises(ModelError, match="needed more than the 1 kB"):
        run_in_child(Job(), "train", "work:linger", {}, memory_cap=1000)


def test_a_cancel_ends_the_child_and_what_it_started():
    job, before, family = Job(), set(psutil.Process().children(recursive=True)), []

    def cancel(progress):
        family.extend(set(psutil.Process().children(recursive=True)) - before)
        job.cancelled.set()

    began = time.monotonic()
    with pytest.raises(Cancelled):
        run_in_child(job.part(cancel), "train", "work:linger", {})
    assert len(family) == 2
    wait_until(lambda: all(map(is_gone, family)), 55 - (time.monotonic() - began))


@pytest.mark.skipif(os.name != "posix", reason="Windows has no SIGTERM")
def test_sigterm_leaves_no_child_behind():
    program = (
        "from tokenpace.engine.core.child import Job, run_in_child\n"
        "run_in_child(Job().part(lambda event: print(flush=True)), 'train', 'work:linger', {})"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.send_signal(signal.SIGTERM)
    assert len(family) == 2
    wait_until(lambda: all(map(is_gone, family)), 30)
