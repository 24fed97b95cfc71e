"""Studies as release 0.2.0 stored them."""

import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tokenpace import StudyStatus
from tokenpace.engine.history.studies import StudyTable
from tokenpace.engine.history.study_items import StudyItem, StudyItems
from tokenpace.engine.studies.kind import encode_result

STORED = json.loads((Path(__file__).parent / "released/studies.json").read_text())


def is_within(old, new):
    if isinstance(old, dict):
        return all(is_within(value, new[name]) for name, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == (new["message"] if isinstance(new, dict) else new)


@pytest.mark.parametrize("kind", STORED)
def test_a_stored_study_opens_whole(engine, kind):
    stored, now, study_id = STORED[kind], datetime.now(UTC), "0" * 32
    texts = {"form": None, "request": json.dumps(stored["request"]), "result": json.dumps(stored["result"])}
    StudyTable(engine._database, None).save(StudyStatus(study_id, kind, "", now, now, "done"), "gone", texts)
    writer = StudyItems(engine._database, study_id, None)
    for item in stored["items"]:
        writer.put(StudyItem(**item))
    writer.flush()
    result = (study := engine.studies.open(study_id)).result()
    assert is_within(stored["result"], json.loads(encode_result(type(result), result)))
    assert result.exit_status == 0
    if kind != "batch":
        assert result.conclusion.outcome == "measured", "a stored text was not judged by today's rules"
        assert result.conclusion.headline
    if kind == "evaluate":
        assert [len(row.cases) for row in result.with_cases(study.items).rows] == [6, 6]
