import time
from datetime import date
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command, config

from tests.support.runs import START, make_run, sitting, store
from tokenpace import Engine, InputError, Settings, Speculation
from tokenpace.engine.core.machine import describe_machine
from tokenpace.engine.history import migrations
from tokenpace.engine.history.series import CONDITIONS

UPGRADED = {"tokenpace": "0.1", "torch": "2.15.0+cpu"}


@pytest.fixture
def history(engine):
    return engine.history


@pytest.fixture
def in_tokyo(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.places("disk", "bucket")
def test_a_database_of_the_first_release_opens(home, monkeypatch):
    monkeypatch.setattr("tokenpace.engine.history.history.PLACED_AT_ONCE", 2)
    home.mkdir()
    old = [make_run(n, cold=n == 0, prompt="今天\0") for n in range(5)]
    with sa.create_engine(f"sqlite:///{home}/tokenpace.db", poolclass=sa.NullPool).begin() as connection:
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", str(Path(migrations.__file__).parent))
        command.upgrade(settings, "0001")
        runs, chats = (sa.Table(name, sa.MetaData(), autoload_with=connection) for name in ("runs", "conversations"))
        columns = set(runs.c.keys())
        for run in old:
            details = run.model_dump(mode="json", exclude=columns, exclude_defaults=True)
            connection.execute(runs.insert(), run.model_dump(include=columns) | {"details": details})
        content = {"messages": [{"role": "assistant", "content": "Hello", "run_id": old[0].id}]}
        connection.execute(chats.insert(), {"id": "c", "updated_at": START, "title": "Hi", "content": content})
    with Engine() as engine:
        assert engine.history.list(machine="laptop") == old[::-1]
        assert [(group.condition, group.runs) for group in engine.history.overview().groups] == [
            ("warm", 4),
            ("cold", 1),
        ]
        assert engine.conversations.open("c").messages[0].run_id == old[0].id
        with engine._database.transaction() as connection:
            owners = "SELECT owner FROM runs UNION SELECT owner FROM conversations"
            assert connection.exec_driver_sql(owners).all() == [(None,)]


def test_every_filter_means_the_same_everywhere(history, in_tokyo):
    plain, other, late = store(
        history,
        [
            make_run(0),
            make_run(1, target="ba/small@cpu/fp32", machine=describe_machine(), kind="bench", workload="story"),
            make_run(4, session="s2", versions=UPGRADED, cold=True, cached_tokens=1),  # 01:00 on 2 March in Tokyo
        ],
    )
    for filters, expected in [
        ({"target": "A/small"}, [late, other, plain]),
        ({"targets": ["a/small@cpu/fp32"]}, [late, plain]),
        ({"machine": "this"}, [other]),
        ({"session": "s2"}, [late]),
        ({"kind": "bench", "workload": "story"}, [other]),
        ({"kind": "bench", "session": "s2"}, []),
        ({"version": "Torch==2.15"}, [late]),
        ({"version": "torch=2.1"}, []),
        ({"condition": "cached"}, [late]),
        ({"condition": "warm"}, [other, plain]),
        ({"since": "2026-03-02"}, [late]),
        ({"until": date(2026, 3, 1)}, [other, plain]),
        ({"since": "2026-03-01 21:30", "until": "2026-03-01T13:00Z"}, [other]),
    ]:
        assert history.list(**filters) == expected, filters
        assert history.ids(**filters) == history.page(0, 9, **filters) == [run.id for run in expected]
        assert history.count(**filters) == history.overview(**filters).runs == len(expected)
    for by, expected in {
        "date": [("2026-03-01", 2), ("2026-03-02", 1)],
        "version": [("torch 2.14.1", 2), ("torch 2.15.0+cpu", 1)],
        "kind": [("bench", 1), ("chat", 1), ("chat", 1)],
    }.items():
        assert [(group.key[by], group.runs) for group in history.overview([by]).groups] == expected
    assert history.page(1, 1) == [other.id]
    assert [speed.target for speed in history.recent_speeds(9)] == [other.target]
    choices = history.choices()
    assert (choices.targets, list(choices.sessions), choices.workloads) == (
        [plain.target, other.target],
        ["s2", "s1"],
        ["story"],
    )


@pytest.mark.places("disk")
@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"since": "01/02/2026"}, "Write it as 2026-12-31"),
        ({"until": "0001-01-01"}, "year"),
        ({"since": "2026-02-01", "until": "2026-01-01"}, "Swap"),
        ({"version": "torch"}, "torch=2.14"),
        ({"condition": "hot"}, "Use warm"),
        ({"colour": "red"}, "no such field"),
        ({"by": ["colour"]}, "cannot be grouped"),
    ],
)
def test_a_bad_filter_is_explained(history, filters, message):
    with pytest.raises(InputError, match=message):
        history.overview(**filters)


def test_no_condition_blends_into_another(history):
    odd = {
        "cold": {"cold": True},
        "contended": {"contended": True},
        "cached": {"cached_tokens": 2},
        "speculative": {"speculation": Speculation(source="prompt", guessed=4, accepted=1)},
        "remote": {"remote": True},
        "estimated": {"counts_estimated": True},
        "branch": {"forced_tokens": 1},
        "no-kv-cache": {"settings": Settings(kv_cache=False)},
        "cancelled": {"finish_reason": "cancelled"},
        "failed": {"finish_reason": "error"},
    }
    assert {"warm", *odd} == set(CONDITIONS)
    store(history, [make_run(decode_tps=rate) for rate in (10, 20, 60, None)])
    store(history, [make_run(1, decode_tps=999, **fields) for fields in odd.values()])
    warm, *others = history.overview(by=[]).groups
    summary = warm.summary("decode_tps")
    assert (warm.runs, summary.count, summary.median, summary.mean) == (4, 3, 20, 30)
    assert {group.condition: group.runs for group in others} == dict.fromkeys(odd, 1)


def test_a_change_names_the_versions(history):
    store(history, sitting(0, 20) + sitting(1, 20.2) + sitting(2, 15, versions=UPGRADED))
    store(history, sitting(3, 30, versions=UPGRADED) + sitting(4, 30, versions=UPGRADED))
    store(history, sitting(5, 10, prompt="Other") + sitting(6, 12, prompt="Other", revision="abc"))
    revised, recovered = history.overview().changes
    assert (revised.slower, revised.versions) == (False, {"model": (None, "abc")})
    assert (recovered.slower, recovered.versions, recovered.runs, recovered.at.day) == (False, {}, (6, 12), 4)
    (slowed,) = history.overview(until=START.replace(day=4, hour=0)).changes
    assert (slowed.slower, slowed.figure, slowed.versions) == (True, "decode_tps", {"torch": ("2.14.1", "2.15.0+cpu")})
    assert (slowed.before, slowed.after) == pytest.approx((20.1, 15), rel=1e-3)
    assert slowed.interval[0] < 15 / 20.1 < slowed.interval[1] < 1


@pytest.mark.places("disk")
@pytest.mark.parametrize(
    "later",
    [
        sitting(1, 10, runs=4),
        sitting(1, 19),
        [make_run(24 + n / 60, decode_tps=rate) for n, rate in enumerate([5, 40, 8, 30, 9, 20])],
        sitting(1, 16) + sitting(2, 22) + sitting(3, 15),
        sitting(1, 10, contended=True),
        sitting(1, 10, prompt="Another"),
        sitting(1, 10, settings=Settings(max_tokens=999)),
        sitting(1, 10, runtime={"backend": "invented", "threads": 1}),
        sitting(1, 10, machine={"id": "server"}),
        sitting(1, 10, target="b@cpu/fp32"),
    ],
    ids=["few", "small", "noisy", "moody", "contended", "prompt", "settings", "threads", "machine", "target"],
)
def test_no_change_is_claimed_without_support(history, later):
    store(history, sitting(0, 20) + later)
    assert history.overview().changes == []


def test_deleting_leaves_the_rest(history):
    gone, alike, alone = store(history, [make_run(0), make_run(1), make_run(2, target="b@cpu/fp32")])
    assert history.delete([]) == 0
    assert history.delete([gone.id, alone.id, "unknown"]) == 2
    assert (history.list(machine="laptop"), history.targets()) == ([alike], [alike.target])
