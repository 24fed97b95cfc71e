import json
from datetime import UTC, datetime
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command, config

from tests.support.runs import make_run, store
from tests.support.tiny_vision import noise
from tokenpace import Batch, Engine, Image
from tokenpace.engine.history import migrations
from tokenpace.engine.history.conversations import ChatMessage, Conversation
from tokenpace.engine.history.database import choose_storage
from tokenpace.engine.studies.studies import Scope

pytestmark = pytest.mark.places("disk", "bucket", "postgres")

# One row of each table, as release 0.1.0 wrote it.
ROWS = json.loads(Path(__file__).with_name("released_rows.json").read_text(encoding="utf-8"))


def test_a_database_of_the_release_opens_whole_and_takes_studies(home, script, llama):
    place = choose_storage(home)
    with place.connect() as connection:
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", str(Path(migrations.__file__).parent))
        command.upgrade(settings, "0002")
        for name, row in ROWS.items():
            times = {column: datetime.fromisoformat(row[column]) for column in row if column.endswith("_at")}
            connection.execute(sa.Table(name, sa.MetaData(), autoload_with=connection).insert(), row | times)
        connection.commit()
    place.close()
    with Engine() as engine:
        (run,), (vote,) = engine.history.list(condition="cold"), engine.votes.list()
        assert (run.text, run.token_ids) == (ROWS["runs"]["details"]["text"], ROWS["runs"]["details"]["token_ids"])
        assert vote.run_ids == (run.id,)
        assert engine.conversations.open(ROWS["conversations"]["id"]).messages[1].run_id == run.id
        assert engine.studies.list() == []
        engine.batch(Batch(target=f"{llama}@cpu", prompts="Hi"))
        assert engine.studies.latest("batch").latest.records[0].text == script.reply


def test_an_upgrade_deletes_no_row_to_meet_a_retention_limit(script, llama):
    def visit(engine):
        engine.studies.within(Scope("ann")).start(Batch(target=f"{llama}@cpu", prompts="Hi")).result()
        store(engine.history, [make_run(created_at=datetime.now(UTC), owner="ann", images=[Image(noise(1))])])
        engine.conversations.of("ann").save(Conversation(messages=[ChatMessage(role="user", content="Hi")]))

    def stored(engine):
        studies = engine.studies.within(Scope("ann")).list()
        return engine.history.count(owner="ann", kind="chat"), len(engine.conversations.of("ann").list()), len(studies)

    with Engine() as engine:
        visit(engine), visit(engine)
        with engine._database.transaction() as connection:  # as the last release left it
            connection.exec_driver_sql("DROP TABLE retention_start")
            connection.exec_driver_sql("UPDATE alembic_version SET version_num = '0004'")
    with Engine() as engine:
        assert stored(engine) == (2, 2, 2)
        visit(engine), visit(engine)
        engine.trim_visitors_history(1, 1), engine.studies.trim_visitors(1)
        assert stored(engine) == (3, 3, 3), "the limits count and delete only what came after the upgrade"
        engine.trim_visitors_pictures(1, 1)
        assert stored(engine) == (2, 3, 3), "only the newer run goes with its picture"
        assert engine.studies.trim_visitors(0) == 3, "the operator can still delete them all"
