import json
from datetime import datetime
from pathlib import Path

import sqlalchemy as sa
from alembic import command, config

from tokenpace import Batch, Engine
from tokenpace.engine.history import migrations
from tokenpace.engine.history.database import choose_storage

# One row of each table, as release 0.1.0 wrote it.
ROWS = json.loads(Path(__file__).with_name("released_rows.json").read_text(encoding="utf-8"))


def test_a_database_of_the_release_opens_whole_and_takes_studies(home, script, llama):
    place = choose_storage(home)
    with place.connect(1) as connection:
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
