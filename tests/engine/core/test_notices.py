import json
import pickle

from tests.support.runs import make_run
from tokenpace.engine.core.notices import Notice, by_severity

CUT = Notice("The reply was cut.", "cut", field="settings.max_tokens", severity="serious")


def test_a_stored_run_keeps_its_notices_whole_and_its_json_has_their_text(engine):
    run = make_run(warnings=[CUT, "Plain text."])
    engine.history.add(run)
    (stored,) = engine.history.list()
    assert [vars(notice) for notice in stored.warnings] == [vars(CUT), vars(Notice(""))]
    assert json.loads(stored.model_dump_json())["warnings"] == ["The reply was cut.", "Plain text."]


def test_a_notice_reaches_another_process_whole():
    assert vars(pickle.loads(pickle.dumps(CUT))) == vars(CUT)


def test_the_most_serious_notice_comes_first_and_none_comes_twice():
    small = Notice("By the way.", severity="info")
    assert by_severity([small, "Mind this.", CUT, small]) == [CUT, "Mind this.", small]
