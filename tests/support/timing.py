"""A machine that is never busy, and whose memory reads a known number of bytes a second."""

from tokenpace.engine.core.machine import CpuWatch

BANDWIDTH = 1e8


def steady_machine(monkeypatch):
    monkeypatch.setattr(CpuWatch, "others_were_busy", lambda self: False)
    monkeypatch.setattr("tokenpace.engine.studies.bench.bandwidth.measure_bandwidth", lambda: BANDWIDTH)
