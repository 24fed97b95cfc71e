"""What rows share is stored once, and every row reads back whole."""

import random
from pathlib import Path

import sqlalchemy as sa
from alembic import command, config

from tests.support.runs import make_run, store
from tests.support.tiny_vision import noise
from tokenpace import Engine, Image
from tokenpace.engine.history import migrations
from tokenpace.engine.history.conversations import ChatMessage, Conversation
from tokenpace.engine.history.schema import holdings, parts, retention_start, runs


def turns(count):
    chance = random.Random(0)
    ids = [chance.randrange(50_000) for _ in range(60 * count)]
    text = "".join(chance.choice(["a", " ", '"', "\\", "\n", "é", "下"]) for _ in range(200 * count))
    return [
        make_run(n, prompt=text[: 200 * n], prompt_token_ids=ids[: 60 * n], prompt_tokens=60 * n)
        for n in range(1, count + 1)
    ]


def stored_bytes(engine, *columns):
    with engine._database.transaction() as connection:
        return sum(len(value) for column in columns for value in connection.scalars(sa.select(column)))


def size(engine):
    return stored_bytes(engine, sa.cast(runs.c.details, sa.Text), parts.c.data)


def test_a_late_turn_takes_no_more_room_than_an_early_one(engine):
    chat, sizes = turns(90), []
    for start in (0, 30, 60):
        store(engine.history, chat[start : start + 30])
        sizes.append(size(engine))
    assert sizes[2] - sizes[1] < 1.3 * sizes[0]
    engine.history.delete(run.id for run in chat[:-1])
    assert engine.history.list() == chat[-1:]
    engine.history.delete([chat[-1].id])
    assert stored_bytes(engine, parts.c.data, holdings.c.part) == 0


def test_runs_of_the_release_are_made_flat_and_keep_their_prompts(home, monkeypatch):
    chat = turns(60)
    with monkeypatch.context() as patch, Engine() as engine:
        patch.setattr("tokenpace.engine.history.parts.PartWriter.cut", lambda *arguments: None)
        store(engine.history, chat)
        before = size(engine)
        with engine._database.transaction(write=True) as connection:
            settings = config.Config(attributes={"connection": connection})
            settings.set_main_option("script_location", str(Path(migrations.__file__).parent))
            for table in (holdings, parts, retention_start):
                table.drop(connection)
            command.stamp(settings, "0003")
    with Engine() as engine:
        engine.history.overview()
        assert engine.history.list()[::-1] == chat
        assert size(engine) < before / 5


def test_a_picture_is_stored_once_and_one_visitors_push_out_no_others(engine):
    one, two, three = (Image(noise(seed)) for seed in range(3))
    kept = store(engine.history, [make_run(images=[one]), make_run(images=[one], owner="bob")])
    chat = Conversation(messages=[ChatMessage(role="user", content="", images=[one])])
    engine.conversations.of("bob").save(chat)
    assert stored_bytes(engine, parts.c.data) <= len(one.data)
    _, newest = store(engine.history, [make_run(images=[image], owner="ann") for image in (two, three)])
    engine.trim_visitors_pictures(10**6, max(len(image.data) for image in (one, two, three)))
    assert set(engine.history.ids()) == {run.id for run in (*kept, newest)}
    assert engine.conversations.of("bob").open(chat.id).messages[0].images == (one,)
