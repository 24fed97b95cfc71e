import psutil
import pytest

from benchmarks.common import verdict
from benchmarks.peers.__main__ import FURTHER_ROWS, HEADLINE_ROWS
from benchmarks.peers.own_rows import OwnRows
from benchmarks.peers.process import Contender
from benchmarks.peers.rounds import FIRST, Table, Trial
from benchmarks.peers.rows import PeerRows
from benchmarks.peers.task import Timing, Unavailable


def steady(rate, **facts):
    """Its warm-up is far slower, and must not count."""
    return lambda number: Timing(1 / rate, rate + number / 100, facts=facts) if number else Timing(9, 0.1)


def missing(number):
    raise Unavailable("missing: install it")


def row(turns, peers, **options):
    table = Table()
    table.compare(Trial("decode", **options).run(turns, rounds=4), "ours", peers, 1)
    return dict(zip(table.HEAD, table.rows[0], strict=True))


@pytest.mark.parametrize(
    ("values", "at_most", "expected"),
    [
        ([1.2, 1.21, 1.22], False, "met"),
        ([1.2, 1.21, 1.22], True, "missed"),
        ([0.8, 0.81, 0.82], False, "missed"),
        ([0.8, 0.81, 0.82], True, "met"),
        ([0.9, 1.5, 1.3], False, "undecided"),
    ],
)
def test_a_verdict_needs_the_whole_interval(values, at_most, expected):
    assert verdict(values, 1, at_most) == expected


@pytest.mark.parametrize("options", [{}, {"measure": FIRST}])
def test_a_peer_counts_with_its_best_settings(options):
    cells = row({"ours": steady(20), "peer, slow": steady(10), "peer, fast": steady(40)}, ["peer"], **options)
    assert cells["against"].startswith("peer, fast")
    assert (cells["times as fast (95% interval)"], cells["verdict"]) == ("0.50 (0.50 to 0.50)", "missed")


def test_no_target_is_met_against_a_missing_or_handicapped_peer():
    turns = {"ours": steady(20), "a": missing, "b": steady(10), "c": steady(10, handicap="no AVX2")}
    assert row(turns, ["b"])["verdict"] == "met"
    assert row(turns, ["a"])["verdict"] == "not measured"
    assert "install it" in row(turns, ["a"])["against"]
    assert row(turns, ["a", "b"])["verdict"] == row(turns, ["c"])["verdict"] == "undecided"


def test_every_row_that_is_offered_exists():
    offered = {name.replace("-", "_") for name in (*HEADLINE_ROWS, *FURTHER_ROWS)}
    assert offered == {name for rows in (PeerRows, OwnRows) for name in vars(rows) if not name.startswith("_")}


@pytest.mark.slow
def test_a_contender_has_its_own_process_and_survives_an_error():
    contender = Contender(psutil.Process)
    try:
        assert contender.call("ppid") == psutil.Process().pid
        with pytest.raises(Unavailable, match="failed: AttributeError"):
            contender.call("nothing")
        assert contender.call("is_running")
        with pytest.raises(Unavailable, match="its process ended"):
            contender.call("kill")
    finally:
        contender.close()
