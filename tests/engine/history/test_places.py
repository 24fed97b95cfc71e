import os
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st

from tests.support import wait_until
from tests.support.postgres import PASSWORD
from tests.support.runs import make_run, store
from tokenpace import Engine, InputError, Request, StorageError
from tokenpace.engine.history import database
from tokenpace.engine.history import postgres as driver

pytestmark = pytest.mark.places("postgres")


@pytest.fixture
def url(place):
    return os.environ["TOKENPACE_DATABASE_URL"]


@pytest.mark.places("disk")
def test_a_space_uses_a_mounted_bucket_and_else_says_that_it_is_temporary(home, tmp_path, monkeypatch):
    bucket = tmp_path / "data"
    bucket.mkdir()
    monkeypatch.setattr(database, "SPACE_BUCKET", bucket)
    with Engine() as laptop:
        assert not laptop.storage.temporary
    monkeypatch.setenv("SPACE_ID", "someone/tokenpace")
    with Engine() as unmounted:
        assert (unmounted.storage.temporary, unmounted.storage.location) == (True, str(home / "tokenpace.db"))
    monkeypatch.setattr(os.path, "ismount", lambda path: path == bucket)
    with Engine() as engine:
        runs = store(engine.history, [make_run()])
        assert (engine.storage.temporary, engine.home) == (False, home)
        with engine._database.transaction() as connection:
            names = ("journal_mode", "locking_mode", "mmap_size")
            assert [connection.scalar(sa.text(f"PRAGMA {name}")) for name in names] == ["delete", "exclusive", 0]
    assert [path.name for path in bucket.rglob("*")] == ["tokenpace", "tokenpace.db"]
    monkeypatch.setenv("TOKENPACE_HOME", str(tmp_path / "after a restart"))
    with Engine() as engine:
        assert engine.history.list() == runs
    monkeypatch.setenv("TOKENPACE_BUCKET", str(tmp_path / "not mounted"))
    with pytest.raises(InputError, match="Mount the bucket"):
        Engine()


def test_a_folder_named_in_python_keeps_its_own_history(engine, tmp_path):
    with Engine(tmp_path / "scratch") as scratch:
        store(scratch.history, [make_run()])
    assert engine.history.count() == 0


def test_a_migration_waits_for_the_replica_that_holds_the_lock(engine, url, monkeypatch):
    monkeypatch.setattr(database, "LOCK_TIMEOUT_S", 60)
    with ThreadPoolExecutor(1) as pool, psycopg.connect(url) as other:
        other.execute("SELECT pg_advisory_xact_lock(%s)", [driver.WRITERS_LOCK])
        count = pool.submit(engine.history.count)
        wait_until(lambda: other.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchone())
        assert other.execute("SELECT to_regclass('runs')").fetchone() == (None,)
    assert count.result() == 0


def test_a_lock_that_stays_is_given_up_on(engine, url, monkeypatch):
    monkeypatch.setattr(database, "LOCK_TIMEOUT_S", 0.01)
    runs = store(engine.history, [make_run()])
    with psycopg.connect(url) as other:
        other.execute("LOCK TABLE runs IN SHARE MODE")
        with pytest.raises(StorageError, match="holds its lock"):
            engine.history.add(make_run())
        assert engine.history.list() == runs


def test_chat_outlives_a_restart_of_the_server(engine, postgres, script, llama):
    request = Request(target=f"{llama}@cpu", prompt="Hi")
    first = engine.generate(request)
    postgres.stop()
    postgres.start()
    second = engine.generate(request)
    postgres.stop()
    try:
        lost = engine.generate(request)
    finally:
        postgres.start()
    assert lost.text == "Hello world." and "not stored" in lost.warnings[0]
    assert "no connection" in engine.storage.notice and "127.0.0.1" not in engine.storage.notice
    assert [run.id for run in (engine.generate(request), lost, second, first)] == engine.history.ids()
    assert engine.storage.notice is None


def test_a_frozen_server_is_waited_for_once(engine, postgres, monkeypatch):
    first, callers, connect = *store(engine.history, [make_run(0)]), [], psycopg.Connection.connect.__func__

    def noted(*args, **options):
        callers.append(threading.current_thread())
        return connect(*args, **options)

    monkeypatch.setattr(psycopg.Connection, "connect", classmethod(noted))
    with postgres.frozen():
        for _ in range(3):
            with pytest.raises(StorageError, match="no connection"):
                engine.history.add(make_run())
    assert callers.count(threading.current_thread()) == 1
    wait_until(lambda: engine._database.storage._outage is None)
    assert [*store(engine.history, [make_run(1)]), first] == engine.history.list()


def test_a_server_that_freezes_in_mid_transaction_is_given_up_on(engine, postgres, monkeypatch):
    engine.history.count()
    monkeypatch.setattr(driver, "SILENCE_S", 0.1)
    with pytest.raises(StorageError, match="no answer"), engine._database.transaction() as open_, postgres.frozen():
        open_.exec_driver_sql("SELECT 1")
    monkeypatch.setattr(driver, "SILENCE_S", 60)
    assert engine.history.count() == 0


@pytest.mark.parametrize(
    "spoil",
    [
        lambda url: url.replace("tester", "stranger"),
        lambda url: f"{url}_missing",
        lambda url: f"{url}?sslmode={PASSWORD}",
        lambda url: url.replace(f":{PASSWORD}", "") + f"?password={PASSWORD}&colour=red",
    ],
    ids=["user", "database", "option", "query"],
)
def test_no_message_has_the_password(url, monkeypatch, caplog, spoil):
    monkeypatch.setenv("TOKENPACE_DATABASE_URL", spoil(url))
    with Engine() as engine, pytest.raises(StorageError, match="TOKENPACE_DATABASE_URL") as caught:
        engine.history.count()
    assert PASSWORD not in f"{caught.value} {engine.storage} {caplog.text}"


@pytest.mark.places("disk")
@given(
    st.sampled_from(
        ["postgres://", "postgresql://", "postgresql+asyncpg://", "mysql://", "postgres:/", "postgres:///", ""]
    ),
    st.lists(st.sampled_from([*"@/:?#%&=[] ", "SECRET"]), max_size=5).map("".join),
    st.sampled_from(["@127.0.0.1/db", "@127.0.0.1:port/db", "@[::1]:1", "@127.0.0.1?port=x"]),
)
def test_a_mistyped_url_shows_no_part_of_its_password(scheme, password, rest):
    try:
        shown = driver.PostgresStorage(f"{scheme}user:{password}{rest}").location  # connects to nothing
    except InputError as error:
        shown = str(error)
    assert "SECRET" not in shown
