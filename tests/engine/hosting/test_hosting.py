import pytest

from tokenpace import InputError, StorageError, Target
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.hosting.configuration import read_hosting
from tokenpace.engine.hosting.limits import Admission, Busy, Limits, Rate
from tokenpace.engine.hosting.redaction import PathRedactor
from tokenpace.engine.serving.recorder import NOT_STORED

CONFIG = '[serve]\r\ntargets = ["a@cpu"]\r\n[limits]\r\nreply_tokens = 9\r\nqueue_length = 3\r\n[users]\r\nann = "é"'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_environment_is_laid_over_the_file(tmp_path, monkeypatch, encoding):
    (tmp_path / "config.toml").write_bytes(CONFIG.encode(encoding))
    filed = read_hosting(tmp_path)
    assert (filed.targets, filed.users, filed.proxy) == ((Target("a", "cpu"),), {"ann": "é"}, False)
    for name, value in {"TARGETS": "b, c@cpu", "LIMIT_REPLY_TOKENS": "4", "USERS": "bob:x:y", "PROXY": "1"}.items():
        monkeypatch.setenv(f"TOKENPACE_{name}", value)
    laid = read_hosting(tmp_path)
    assert (laid.targets, laid.users, laid.proxy) == ((Target("b"), Target("c", "cpu")), {"bob": "x:y"}, True)
    assert laid.limits == Limits(reply_tokens=4, queue_length=3)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("LIMIT_QUEUE_LENGTH", "0", "queue_length"),
        ("USERS", "ann:pass,word", "User 2"),
        ("USERS", ",", "User 1"),
        ("TARGETS", "a@cpu/int3", "int3"),
        ("CONFIG", "absent.toml", "absent.toml"),
    ],
)
def test_a_bad_setting_stops_the_start(tmp_path, monkeypatch, name, value, words):
    monkeypatch.setenv(f"TOKENPACE_{name}", value)
    with pytest.raises(InputError, match=words):
        read_hosting(tmp_path)


def test_a_rate_refills_and_remembers_a_bounded_number_of_clients(monkeypatch):
    monkeypatch.setattr("tokenpace.engine.hosting.limits.REMEMBERED_CLIENTS", 2)
    now = [0.0]
    rate = Rate(2, "requests", lambda: now[0])
    rate.charge("a"), rate.charge("a")
    with pytest.raises(Busy, match="in 30 s"):
        rate.charge("a")
    now[0] = 30.0
    rate.charge("a"), rate.charge("b"), rate.charge("c")
    assert [rate.check(client) for client in "abc"] == [2, 1, 1]


def test_a_refused_measurement_says_whose_is_in_the_way():
    def measure(client, owner):
        return admission.admit(client, lambda: (client, lambda: client in over), measurement=True, owner=owner)

    admission, over = Admission(Limits(measurements=2)), set()
    measure("school", "ann"), measure("home", "bob")
    refusals = {("school", "ann"): "Wait for yours", ("school", "cy"): "Someone at", ("work", "di"): "Other visitors"}
    for caller, words in refusals.items():
        with pytest.raises(Busy, match=words):
            measure(*caller)
    over.add("school")
    assert measure("work", "di") == "work"
    admission = Admission(Limits(measurements_each=2))
    assert measure("home", "bob") == measure("home", "bob")


def test_the_databases_host_is_not_shown(tmp_path):
    said = "The database at db.internal:5432 cannot be used."
    shown = PathRedactor(tmp_path).redact([StorageError(said), Notice(f"This run was not stored. {said}", NOT_STORED)])
    assert isinstance(shown[0], StorageError) and "db.internal" not in str(shown)
