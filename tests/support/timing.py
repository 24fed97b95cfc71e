"""A machine that is never busy, and whose memory reads a known number of bytes a second."""

from tokenpace.engine.core.machine import CpuWatch
from tokenpace.engine.core.stream import Job

BANDWIDTH = 1e8
PROCESS_BYTES = 300 * 10**6


def no_memory_child(monkeypatch):
    """Starting a process takes seconds, and it would not have a test's scripted backend."""
    monkeypatch.setattr("tokenpace.engine.measures.memory.run_child", lambda job, home, task: PROCESS_BYTES)


def prepared(engine, name):
    return engine._gateway.prepare(Job(), engine._gateway.resolve(name))


def steady_machine(monkeypatch):
    no_memory_child(monkeypatch)
    monkeypatch.setattr(CpuWatch, "others_were_busy", lambda self: False)
    monkeypatch.setattr("tokenpace.engine.measures.bandwidth.measure_bandwidth", lambda: BANDWIDTH)
