import random

import numpy as np
import pytest

from tests.support.runs import make_run, sitting, store
from tokenpace.engine.history import timeline as limits

pytestmark = pytest.mark.places("disk")


def test_ordinary_chats_are_one_line_with_marks(engine):
    conditions = [{"cold": True}, {"cached_tokens": 2}, {"cached_tokens": 2, "contended": True}, {}]
    chats = [make_run(n / 60, decode_tps=n + 1.0, **fields) for n, fields in enumerate(conditions)]
    later = [make_run(1, decode_tps=None), make_run(1.1, session="s2", target="b@cpu/fp32")]
    store(engine.history, chats + later)
    timeline = engine.history.timeline(shared=True)
    assert [band.steps for band in timeline.bands] == [range(4), range(4, 5), range(5, 6)]
    assert timeline.steps == [run.created_at for run in chats + later]
    small, other = timeline.lines
    assert [(p.place, p.median, p.conditions) for p in small.by_step["decode_tps"]] == [
        (0, 1, {"cold": 1}),
        (1, 2, {"cached": 1}),
        (2, 3, {"cached": 1, "contended": 1}),
        (3, 4, {}),
    ]
    assert (len(small.by_step["ttft_s"]), other.target, other.machine) == (5, "b@cpu/fp32", "")
    assert [(group.runs, group.marked("cached")) for group in timeline.overview.groups] == [(1, 0), (5, 2)]
    assert engine.history.timeline(without_conditions=["cold", "contended"]).overview.runs == 4


def test_medians_use_replies_that_ran_alone_and_a_batch_is_one_mark_at_its_total_rate(engine):
    row = {"kind": "batch", "contended": True, "batch_size": 4, "decode_tps": 3.0, "completion_tokens": 6, "total_s": 2}
    waves = [make_run(0.1 + seconds / 3600, **row) for seconds in (0, 0, 0, 0, 2, 2, 2, 2)]
    straggler = make_run(0.1 + 5 / 3600, **row | {"contended": False, "batch_size": 1, "completion_tokens": 12})
    callers = [make_run(0.2, **row | {"kind": "api", "batch_size": 2, "completion_tokens": 20}) for _ in range(2)]
    busy = [
        make_run(0.3, contended=True, decode_tps=1.0, target=target) for target in ("a/small@cpu/fp32", "b@cpu/fp32")
    ]
    store(engine.history, [make_run(decode_tps=9.0), *waves, straggler, *callers, *busy])
    timeline = engine.history.timeline()
    small, only_busy = timeline.lines
    assert [point.median for point in small.by_step["decode_tps"]] == [9]
    assert [(point.runs, point.median) for point in small.batches] == [(9, pytest.approx(60 / 6)), (2, 20)]
    assert [point.conditions for point in only_busy.by_step["decode_tps"]] == [{"contended": 1}]
    assert [group.summary("decode_tps").median for group in timeline.overview.groups] == [1, 9]
    assert (timeline.overview.runs, timeline.overview.left_out) == (14, 12)
    assert engine.history.overview(shared=False, condition="contended").left_out == 0


def test_a_history_of_batches_alone_has_marks_and_no_medians(engine):
    store(engine.history, [make_run(kind="batch")])
    timeline = engine.history.timeline(["target", "date"])
    assert (timeline.overview.groups, len(timeline.lines[0].batches)) == ([], 1)


def test_machines_do_not_share_a_line_nor_sessions_a_visit(engine):
    places = [{"session": "here"}, {"session": "there", "machine": {"id": "server"}}] * 3
    store(engine.history, [make_run(n / 60, **place) for n, place in enumerate(places)])
    lines = engine.history.timeline().lines
    assert {line.machine: [p.place for p in line.by_step["ttft_s"]] for line in lines} == {
        "laptop": [0, 1, 2],
        "server": [3, 4, 5],
    }


def test_many_runs_become_percentiles_and_crowd_out_no_chat(engine, monkeypatch):
    for name, limit in {"SEPARATE_VISITS": 2, "SEPARATE_STEPS": 7, "EARLIER_STEPS": 2}.items():
        monkeypatch.setattr(limits, name, limit)
    chance = random.Random(1)
    batch = [make_run(240 + n / 600, decode_tps=chance.random(), prompt_tokens=n) for n in range(40)]
    old = [run for day in range(4) for run in sitting(day, 10 + day, runs=2)]
    store(engine.history, old + batch + sitting(11, 20, runs=3))
    timeline = engine.history.timeline()
    assert [(len(band.steps), band.visits) for band in timeline.bands] == [(2, 4), (4, 1), (3, 1)]
    points = timeline.lines[0].by_step["decode_tps"]
    assert [point.runs for point in points] == [4, 4, 10, 10, 10, 10, 1, 1, 1]
    expected = np.percentile([run.decode_tps for run in batch[10:20]], [10, 50, 90])
    assert (points[3].low, points[3].median, points[3].high) == pytest.approx(expected)
    assert points[3].prompt_tokens == 14
    assert sum(point.runs for point in timeline.lines[0].first_token_by_length) == 51


@pytest.mark.parametrize(
    ("filters", "found"),
    [
        ({"until": "2026-03-01 21:32"}, 1),
        ({"until": "2026-03-01T2132"}, 1),
        ({"until": "2026-03-01 21"}, 1),
        ({"until": "2026-03-01 21:32:34"}, 1),
        ({"until": "2026-03-01 12:32Z"}, 1),
        ({"until": "2026-03-01T13:32+01:00"}, 1),
        ({"until": "2026-03-01 21:32:34.1"}, 0),
        ({"until": "2026-03-01 21:32:33"}, 0),
        ({"until": "2026-03-01 21:31"}, 0),
        ({"since": "2026-03-01 21:32", "until": "2026-03-01 21:32"}, 1),
        ({"since": "2026-03-01 21:33"}, 0),
        ({"min_prompt_tokens": 3, "max_prompt_tokens": 3}, 1),
        ({"max_prompt_tokens": 2}, 0),
    ],
)
def test_a_bound_includes_all_that_it_names(engine, filters, found):
    store(engine.history, [make_run((32 * 60 + 34.5) / 3600)])
    assert engine.history.count(zone="Asia/Tokyo", **filters) == found


def test_days_are_those_of_the_zone(engine):
    store(engine.history, [make_run(0), make_run(4)])
    groups = engine.history.timeline(["date"], zone="Asia/Tokyo").overview.groups
    assert [group.key["date"] for group in groups] == ["2026-03-02", "2026-03-01"]
