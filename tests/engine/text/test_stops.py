from hypothesis import given
from hypothesis import strategies as st

from tokenpace.engine.text.reply_parser import StopFilter

words = st.text("ab", min_size=1, max_size=4)


@given(pieces=st.lists(st.text("abc", max_size=4), max_size=8), stops=st.lists(words, max_size=3), as_ids=st.booleans())
def test_stops_are_found_wherever_the_pieces_are_cut(pieces, stops, as_ids):
    form = (lambda text: tuple(map(ord, text))) if as_ids else str
    stop_filter, passed, seen = StopFilter(map(form, stops), form("")), form(""), ""
    for piece in pieces:
        passed, seen = passed + stop_filter.push(form(piece)), seen + piece
        if not stop_filter.stopped:
            held = seen[len(passed) :]
            assert not held or any(stop.startswith(held) for stop in stops)
    found = sorted((seen.find(stop) + len(stop), seen.find(stop)) for stop in stops if stop in seen)
    assert passed + stop_filter.flush() == form(seen[: found[0][1]] if found else seen)
    assert stop_filter.stopped == bool(found)
