import pytest

from tests.support import tiny
from tests.support.scripted import Script, use_backend
from tokenpace import InputError, Request
from tokenpace.engine.studies.compare.records import ComparisonRequest


@pytest.fixture
def scripts(monkeypatch):
    made = {precision: Script(tiny.byte_level_bpe()) for precision in ("fp32", "bf16")}
    made["fp32"].reply, made["bf16"].reply = "It is 1", "It is 2"
    use_backend(monkeypatch, lambda files: made[files.target.precision])
    return made


@pytest.fixture
def ask(llama):
    def ask(*more, **options):
        targets = [f"{llama}@cpu/fp32", f"{llama}@cpu/bf16", *more]
        return ComparisonRequest(requests=[Request(target=target, prompt="Hi") for target in targets], **options)

    return ask


def texts(result):
    return tuple(reply.text for reply in result.turns[-1].replies)


@pytest.mark.slow
def test_blind_columns_are_shuffled_and_a_vote_counts_once(scripts, engine, ask):
    rounds = [engine.studies.start(ask(blind=True, variants=["", "top_k 1"], mark_partings=False)) for _ in range(25)]
    assert {texts(study.result()) for study in rounds} == {("It is 1", "It is 2"), ("It is 2", "It is 1")}
    assert {(study.latest.order, len(study.latest.turns[0].runs)) for study in rounds} == {((0, 1), 0)}
    study = next(study for study in rounds if texts(study.latest)[0] == "It is 2")
    study = engine.studies.resume(study.id, ask(blind=True, turn=1, variants=["", "top_k 1"]))
    assert texts(study.result()) == ("It is 2", "It is 1")
    assert engine.history.count() == 0
    with pytest.raises(InputError, match="Vote for one"):
        engine.vote(study.id, 2)
    voted = engine.vote(study.id, 0)
    assert all(run.text in run.prompt for run in voted.latest.turns[1].runs.values())
    assert voted.status.outcome.endswith("bf16")
    with pytest.raises(InputError, match="nothing to vote on"):
        engine.vote(study.id, 0)
    with pytest.raises(InputError, match="ended with your vote"):
        engine.studies.resume(study.id, ask(blind=True, turn=2))
    (vote,) = engine.votes.list()
    assert vote.contenders[vote.winner].endswith("bf16 (top_k 1)")
    assert engine.history.count(kind="compare") == engine.history.count() == 4


def test_a_stopped_blind_turn_shows_nothing_until_it_is_resumed(scripts, engine, ask):
    reached, resume = scripts["bf16"].pause_at(3)
    study = engine.studies.start(ask(blind=True))
    assert reached.wait(60)
    assert "bf16" not in f"{study.status} {study.latest}" and "It is" not in str(study.latest)
    study.cancel()
    resume.set()
    assert "It is" not in str(study.result())
    with pytest.raises(InputError, match="Not every reply is finished"):
        engine.vote(study.id, "tie")
    with pytest.raises(InputError, match="cut short"):
        engine.studies.resume(study.id, ask(blind=True, turn=1))
    assert engine.studies.resume(study.id).result().ready_for_vote
    runs = engine.vote(study.id, "no vote").latest.turns[0].runs.values()
    assert [run.text for run in runs] == ["It is 1", "It is 2"] and len({run.settings.seed for run in runs}) == 1
    assert (engine.votes.list(), engine.history.count()) == ([], 2)


def test_a_failed_column_ends_a_blind_round(scripts, engine, ask):
    result = engine.studies.start(ask("./nowhere", blind=True)).result()
    assert not (result.hidden or result.ready_for_vote) and "no folder" in result.turns[0].replies[2].problem
    assert engine.history.count(kind="compare") == 2


def test_a_retry_replaces_one_reply_and_its_parting(scripts, engine, ask):
    study = engine.studies.start(ask())
    (first,) = study.result().turns
    scripts["bf16"].reply = "It was 2"
    (again,) = engine.studies.resume(study.id, ask(only=1)).result().turns
    assert (again.runs[0].id, again.replies[1].text) == (first.runs[0].id, "It was 2")
    assert [parting.offset for parting in (*first.partings, *again.partings)] == [6, 2]
    with pytest.raises(InputError, match="gone on somewhere else"):
        engine.studies.resume(study.id, ask(turn=2))
