from dataclasses import replace

import pytest

from benchmarks.stress_clients import WHOLE_TOKENS, Call, judge, report_memory
from tests.support.runs import make_run

GOOD = Call("111111", "whole", " 111111. Ticket 111111.", WHOLE_TOKENS)
ISSUED = {"111111", "222222"}


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({}, None),
        ({"text": " 111111. Ticket 222222."}, "Lacks its own number, or has another's"),
        ({"text": " 111111."}, "Not whole"),
        ({"tokens": None}, "Not whole"),
        ({"outcome": "dropped"}, "Not cancelled"),
        ({"outcome": "refused"}, "Refused, but run"),
        ({"outcome": "broken"}, "Neither a whole reply nor a clear refusal"),
    ],
)
def test_each_wrong_reply_is_noticed(change, fault):
    assert judge(replace(GOOD, **change), make_run(text=GOOD.text), ISSUED) == fault


def test_a_leak_is_noticed_and_filling_caches_is_not():
    assert report_memory([(10**9 + second * 10**6, 1, 1) for second in range(100)]) == ["Memory grew by 6.8%"]
    assert report_memory([(10**9 + min(second, 20) * 10**7, 1, 1) for second in range(100)]) == []
