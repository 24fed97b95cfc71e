import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tokenpace import InputError
from tokenpace.engine.core.files import TextFile, decode_text, read_json, read_text, write_atomically

TEXT = st.text(st.characters(exclude_categories=("Cs",), exclude_characters="\0\r\ufeff"), max_size=30)
SCALARS = st.none() | st.booleans() | st.integers(-(2**62), 2**62) | st.floats(-1e300, 1e300) | TEXT
OBJECTS = st.dictionaries(TEXT, SCALARS | st.lists(SCALARS, max_size=3), min_size=1, max_size=3)


@given(text=TEXT, encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
@example("BM is how a bitmap starts", "utf-8")
@example("A \x1b[31mred\x1b[0m word", "utf-8")
@example('<meta charset="windows-1252"> café', "utf-8")
@example("Ã© ¤¤¤ is how mojibake looks", "utf-8")
@example("café", "cp1252")
@example("Hi\n", "utf-16-le")
@example("„groß“ ist größer", "cp1252")
@example("l’état «\xa0indéterminé\xa0», ou «\xa0fermé…»", "cp1252")
@example("頻", "utf-8")
@example("name;Größe\nZoë’s;3 €\n", "cp1252")
def test_text_is_read_as_it_was_written(text, encoding):
    assert decode_text(text.encode(encoding), "a") == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_file_is_read_beyond_the_part_that_shows_its_encoding(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr("tokenpace.engine.core.files._BLOCK", 100)
    (tmp_path / "a").write_text(text := "plain\n" * 50 + "今天下雨了\n", encoding=encoding)
    assert TextFile(tmp_path / "a").notes == []
    assert read_text(tmp_path / "a") == text


@pytest.mark.parametrize(
    "data",
    [
        ("Où est la gare ?\n" * 200).encode() + b"it\x92s",
        "Hello\n今天下雨".encode()[:-1],
        ("Where?\n" * 200 + "Zoë\n").encode() + b"it\x92s",
    ],
    ids=["a stray byte", "cut short", "a stray byte and one accent"],
)
def test_text_that_would_be_garbled_is_refused_with_its_line(data):
    with pytest.raises(InputError, match=f"a.csv, line {len(data.splitlines())}: .*UTF-8"):
        decode_text(data, "a.csv")


def test_a_file_with_the_longest_name_is_written_whole(tmp_path):
    write_atomically(path := tmp_path / "out" / ("n" * 255), "Hi")
    assert (list(path.parent.iterdir()), path.read_text()) == ([path], "Hi")


def test_a_models_json_is_utf8(tmp_path):
    (tmp_path / "a").write_text('{"Ã©": "Ġ"}', encoding="utf-8")
    assert read_json(tmp_path / "a") == {"Ã©": "Ġ"}
    (tmp_path / "a").write_text('{"a": "é"}', encoding="cp1252")
    with pytest.raises(InputError, match="not UTF-8"):
        read_json(tmp_path / "a")


@pytest.mark.slow
@given(values=st.lists(OBJECTS, max_size=4), indent=st.sampled_from([None, 1]), listed=st.booleans())
def test_json_is_read_as_lines_as_a_list_or_indented(tmp_path, values, indent, listed):
    text = json.dumps(values, indent=indent) if listed else "\n".join(json.dumps(v, indent=indent) for v in values)
    (tmp_path / "a").write_text(text)
    assert [(each.value, each.problem) for each in TextFile(tmp_path / "a").json_values()] == [
        (v, None) for v in values
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"a": 1\n{"a": 2}\n1. Hello\n"open\n{"a": 3}', ["1 bad", "2", "3 bad", "4 bad", "5"]),
        ('[\n{"a": 1},\n{"a": }\n]', ["2", "3 fatal"]),
        ('{\n"a": 1\n}\n{\n"a" 2\n}', ["1", "5 fatal"]),
        ('[{"a": 1},\n{"a": 2}', ["1", "2", "2 fatal"]),
    ],
)
def test_damaged_json_names_its_line(tmp_path, text, expected):
    (tmp_path / "a").write_text(text)
    found = TextFile(tmp_path / "a").json_values()
    assert [f"{each.line}{' fatal' if each.fatal else ' bad' if each.problem else ''}" for each in found] == expected
