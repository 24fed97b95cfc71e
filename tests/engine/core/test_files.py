import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tokenpace import InputError
from tokenpace.engine.core.files import TextFile, read_json_values, read_text

TEXT = st.text(st.characters(exclude_categories=("Cs",), exclude_characters="\0\r\ufeff"), max_size=30)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT
VALUES = SCALARS | st.dictionaries(TEXT, SCALARS | st.lists(SCALARS, max_size=3), max_size=3)


@given(text=TEXT, encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
@example("BM is how a bitmap starts", "utf-8")
@example("A \x1b[31mred\x1b[0m word", "utf-8")
@example('<meta charset="windows-1252"> café', "utf-8")
@example("a" * (2**21 - 1) + "é", "utf-8")
@example("a" * 2**21 + "é!", "cp1252")
@example("café", "cp1252")
@example("Hi\n", "utf-16-le")
def test_text_is_read_as_it_was_written(tmp_path, text, encoding):
    (tmp_path / "a").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a") == text
    assert bool(TextFile(tmp_path / "a").notes) == (encoding == "cp1252")


@given(text=TEXT, last=st.characters(min_codepoint=128, exclude_categories=("Cs",)), cut=st.integers(1, 3))
def test_cut_utf8_is_never_misread_in_silence(tmp_path, text, last, cut):
    (tmp_path / "a").write_bytes(text.encode() + last.encode()[: min(cut, len(last.encode()) - 1)])
    try:
        read_text(tmp_path / "a")
    except InputError as error:
        assert "middle of a character" in str(error)
    else:
        assert "Windows-1252" in TextFile(tmp_path / "a").notes[0]


@given(
    values=st.lists(VALUES, max_size=4),
    size=st.integers(1, 40),
    indent=st.sampled_from([None, 1]),
    listed=st.booleans(),
)
def test_json_can_be_cut_into_pieces_anywhere(values, size, indent, listed):
    text = json.dumps(values, indent=indent) if listed else "\n".join(json.dumps(v, indent=indent) for v in values)
    found = list(read_json_values(text[at : at + size] for at in range(0, len(text), size)))
    assert [(each.value, each.problem) for each in found] == [(value, None) for value in values]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"a": 1\n{"a": 2}\n1. Hello\n"open\n{"a": 3}', ["1 bad", "2", "3 bad", "4 bad", "5"]),
        ('[\n{"a": 1},\n{"a": }\n]', ["2", "3 fatal"]),
        ('{\n"a": 1\n}\n{\n"a" 2\n}', ["1", "5 fatal"]),
        ("[1,\n2", ["1", "2", "2 fatal"]),
    ],
)
def test_damaged_json_names_its_line(text, expected):
    found = read_json_values(text.splitlines(keepends=True))
    assert [f"{each.line}{' fatal' if each.fatal else ' bad' if each.problem else ''}" for each in found] == expected
