import json
import threading

import pytest

from tests.engine.serving.remote.mock import BREAK, DONE, HANG, Status, delta, saying
from tests.support import wait_until
from tokenpace import Batch, InputError, ModelError
from tokenpace.ui.cli.main import main


def batch(count, **fields):
    return Batch(target="m@box", prompts=[str(number) for number in range(count)], raw=True, **fields)


def echo(body):
    return saying(body["prompt"], "!")


def texts(path):
    return [json.loads(line)["text"] for line in path.read_text().splitlines()]


def test_a_slow_request_holds_up_no_other_and_results_keep_their_order(engine, mock):
    last_arrived = threading.Event()

    def answer(body):
        if body["prompt"] == "5":
            last_arrived.set()
        assert body["prompt"] != "0" or last_arrived.wait(30)
        return Status(400, {"error": "too long"}) if body["prompt"] == "3" else echo(body)

    mock.answers = [answer]
    result = engine.batch(batch(6, concurrency=2))
    assert [record.text for record in result.records] == ["0!", "1!", "2!", "", "4!", "5!"]
    assert "too long" in result.records[3].message and result.records[0].run.contended
    assert [(point.concurrency, point.requests, point.failed) for point in result.by_concurrency] == [(2, 6, 1)]


def test_a_sweep_reaches_each_concurrency(engine, mock):
    three = threading.Barrier(3)

    def answer(body):
        if int(body["prompt"]) >= 2:
            three.wait(30)
        return echo(body)

    mock.answers = [answer]
    result = engine.batch(batch(8, concurrency="1, 3"))
    assert [record.run.contended for record in result.records] == [False] * 2 + [True] * 6
    assert [(point.concurrency, point.requests) for point in result.by_concurrency] == [(1, 2), (3, 6)]
    seconds = sum(2 * point.requests / point.tokens_per_second for point in result.by_concurrency)
    assert (result.duration_seconds, result.tokens_per_second) == pytest.approx((seconds, 16 / seconds))
    with pytest.raises(InputError, match="need 4 results"):
        engine.batch(batch(3, concurrency=[1, 3]))
    with pytest.raises(InputError, match="for remote targets"):
        Batch(target="m@cpu", concurrency=2)


def test_a_batch_resumes_after_a_stop_and_after_an_outage(engine, mock, tmp_path):
    path = tmp_path / "o.jsonl"
    mock.answers = [lambda body: HANG if body["prompt"] != "0" else echo(body)]
    study = engine.studies.start(batch(9, concurrency=2, output=path))
    wait_until(lambda: study.latest.done and mock.hanging.is_set())
    study.cancel()
    assert (study.result().cancelled, texts(path), mock.left.wait(30)) == (True, ["0!"], True)
    mock.answers = [lambda body: Status(401) if int(body["prompt"]) >= 4 else echo(body)]
    with pytest.raises(ModelError, match="wants a key"):
        engine.batch(batch(9, concurrency=1, output=path, resume=True))
    assert (len(texts(path)), mock.bodies[-1]["prompt"]) == (4, "4")
    mock.answers = [[delta("Half"), BREAK]]
    with pytest.raises(ModelError, match="broke the connection"):
        engine.batch(batch(9, concurrency=1, output=path, resume=True))
    mock.answers = [echo]
    assert engine.batch(batch(9, concurrency=[1, 2], output=path, resume=True)).resumed == 4
    assert texts(path) == [f"{number}!" for number in range(9)]


def test_the_commands(mock, capsys):
    def call(line):
        with pytest.raises(SystemExit) as exit:
            main([*line.split(), "--endpoint", f"box={mock.url}"])
        return (exit.value.code, *capsys.readouterr())

    assert call("generate Hi -m m@box")[:2] == (0, "Hello world\n")
    assert len(json.loads(call("compare Hi -m m@box -m n@box --json")[1])) == 2
    assert json.loads(call("doctor --json")[1])["endpoints"][0]["models"] == ["m", "<b>"]
    mock.answers = [[delta("No usage", "stop"), DONE]]
    status, out, err = call("batch --samples 6 -m m@box --concurrency 1,2")
    table = [
        line.split()[:3] for line in out.partition("Requests at once")[2].splitlines() if line.strip()[:1].isdigit()
    ]
    assert (status, table) == (0, [["1", "2", "0"], ["2", "4", "0"]]), out
    assert "include the network" in err and "rates are estimates" in err
    for line in ("generate Hi -m m@bocks", "batch -m m@bocks -o new.csv", "compare Hi -m m@box -m m@bocks"):
        status, out, err = call(line)
        assert (status, out, "Unknown device 'bocks'" in err) == (2, "", True)
    status, _, err = call("generate Hi --endpoint http://me:SECRET@host.invalid")
    assert (status, "name of its own" in err, "SECRET" in err) == (2, True, False)
