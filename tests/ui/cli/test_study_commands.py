import io
import json

import pytest

from tokenpace import Batch
from tokenpace.engine.studies.studies import Scope
from tokenpace.ui.cli.main import main


@pytest.fixture
def call(capsys, monkeypatch):
    def call(line, stdin=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(stdin))
        with pytest.raises(SystemExit) as ended:
            main(["studies", *line.split()])
        return ended.value.code, "".join(capsys.readouterr())

    return call


@pytest.mark.slow
def test_a_study_is_cancelled_resumed_shown_and_deleted(call, engine, script, llama, monkeypatch, capsys):
    monkeypatch.setattr("tokenpace.engine.studies.supervisor.SAVE_EVERY_S", 0.05)
    script.reply = [70] * 9  # and no end token, so it writes until it is stopped
    endless = Batch(target=f"{llama}@cpu", prompts=["a"], samples=10_000, batch_size=1, output="out.jsonl")
    study = engine.studies.start(endless)
    start = study.id[:8]
    assert call(f"resume {start}")[0] == 2
    assert "cancelled" in call(f"cancel {start}")[1]
    assert (call(f"watch {start}")[0], call(f"cancel {start}")[0]) == (1, 2)

    (short := engine.studies.start(Batch(target=f"{llama}@cpu", prompts=["a", "b"], batch_size=1))).cancel()
    short.result()
    assert call(f"resume {short.id}")[0] == 0
    shown = json.loads(call(f"show {short.id}")[1])
    assert (shown["state"], shown["request"]["prompts"], shown["result"]["done"]) == ("done", ["a", "b"], 2)
    assert [each["id"] for each in json.loads(call("list --kind batch --json")[1])] == [short.id, study.id]
    assert [call(line)[0] for line in ("list --kind bach", "show xyz", "delete", "delete --all")] == [2] * 4

    visitor = engine.studies.within(Scope("ann"))
    visitor.start(Batch(target=f"{llama}@cpu", prompts="a")).result()
    assert "Deleted 2 studies" in call("delete --all", "y\n")[1]
    assert len(visitor.list()) == 1
    assert "Deleted 1 study" in call("delete --visitors --yes")[1]
