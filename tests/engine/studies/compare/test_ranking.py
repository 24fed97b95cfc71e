import math
import random

import pytest

from tokenpace import InputError, Vote
from tokenpace.engine.studies.compare.ranking import rank


def win(winner, *others):
    return Vote(contenders=[*others, winner], verdict="win", winner=len(others))


def test_two_contenders_get_the_closed_form():
    best, other = rank([win("a", "b")] * 750 + [win("b", "a")] * 250)
    assert (best.contender, best.votes, best.wins) == ("a", 1000, 750)
    assert best.rating - other.rating == pytest.approx(400 * math.log10(3), abs=0.5)
    error = 400 / math.log(10) / math.sqrt(1000 * 0.75 * 0.25) / 2
    assert best.interval == pytest.approx((best.rating - 1.96 * error, best.rating + 1.96 * error), abs=0.1)


def test_intervals_cover_the_truth():
    chance, truth, covered = random.Random(0), {"a": 1150, "b": 1000, "c": 850}, []
    for _ in range(100):
        pairs = (chance.sample(sorted(truth), 2) for _ in range(90))
        votes = [
            win(x, y) if chance.random() < 1 / (1 + 10 ** ((truth[y] - truth[x]) / 400)) else win(y, x)
            for x, y in pairs
        ]
        covered += [s.interval[0] < truth[s.contender] < s.interval[1] for s in rank(votes)]
    assert 0.91 < sum(covered) / len(covered) < 0.99


def test_few_votes_unbeaten_contenders_ties_and_separate_groups():
    assert [standing.rating for standing in rank([win("a", "b")] * 9)] == [None, None]
    assert 1000 < rank([win("a", "b", "c")] * 10)[0].rating < 2000
    draws = [Vote(contenders=["a", "b"], verdict=verdict) for verdict in ("tie", "all bad")] * 5
    standings = rank([*draws, win("c", "d"), win("e", "e")])
    assert [(s.contender, s.group, s.rating) for s in standings] == [
        ("a", 1, 1000),
        ("b", 1, 1000),
        ("c", 2, None),
        ("d", 2, None),
    ]


def test_votes_are_checked_and_stored(engine):
    with pytest.raises(InputError):
        Vote(contenders=["a", "b"], verdict="win", winner=2)
    engine.votes.add(win("a", "b"))
    assert engine.votes.list() == [win("a", "b")]
    assert [standing.wins for standing in engine.ranking()] == [1, 0]


@pytest.mark.parametrize("newcomer", [[win("c", "a")], [win("b", "c")], [win("b", "c")] * 10, [win("c", "a")] * 10])
def test_a_newcomer_leaves_a_settled_pair_settled(newcomer):
    settled = [win("a", "b")] * 40 + [win("b", "a")] * 10
    before, after = ({s.contender: s for s in rank(votes)} for votes in (settled, settled + newcomer))
    for name in "ab":
        low, high = before[name].interval
        assert after[name].interval[1] - after[name].interval[0] == pytest.approx(high - low, rel=0.1)
    assert after["a"].interval[0] > after["b"].interval[1]
    ratings = [s.rating for s in after.values() if s.rating is not None]
    assert sum(ratings) / len(ratings) == pytest.approx(1000)


def test_one_contender_with_enough_votes_has_no_field_to_be_rated_in():
    assert [s.rating for s in rank([win("a", "b"), win("c", "a")] * 5)] == [None] * 3
