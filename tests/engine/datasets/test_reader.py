import csv
import gzip
import io
import json

import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenpace import InputError
from tokenpace.engine.datasets.reader import read_items

PROMPTS = ["Café, s’il vous plaît", 'Say "hi"; then stop', "3 € a\tday"]


def read(folder, name, content, **options):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_items(None, path, **options))


def prompts(*arguments, **options):
    return [item.problem or item.context for item in read(*arguments, **options)]


def table(rows, delimiter=","):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return buffer.getvalue()


FILES = {
    "a.txt": "\n" + "  \n\n  ".join(PROMPTS),
    "a.jsonl": "\n\n".join(json.dumps({"Prompt": p, "id": 1}, ensure_ascii=False) for p in PROMPTS),
    "pasted.jsonl": "\n".join(["```jsonl", "// notes", *(json.dumps(p) for p in PROMPTS), "```"]),
    "pasted.csv": "```csv\n" + table([["n", "prompt"], *enumerate(PROMPTS)]) + "```\n",
    "array.json": json.dumps([{"prompt": p} for p in PROMPTS], ensure_ascii=False, indent=2),
    "indented.json": "\n".join(json.dumps({"prompt": p}, ensure_ascii=False, indent=1) for p in PROMPTS),
    "strings.json": json.dumps(PROMPTS, ensure_ascii=False),
    "one column.csv": table([["prompt"], *([p] for p in PROMPTS)]),
    "unquoted.csv": "\n".join(["PROMPT", *PROMPTS]),
    "semicolons.CSV": "sep=;\n" + table([["id", " Prompt "], *enumerate(PROMPTS), ["", ""]], ";"),
    "tabs.tsv": table([["My prompts"], [], ["prompt", "note"], *([p, "a, b"] for p in PROMPTS)], "\t"),
    "titled.csv": table([["Prompts", ""], ["", ""], ["n", "text"], *enumerate(PROMPTS)]),
    "titled prompt.csv": table([["Prompt"], ["n", "prompt"], *enumerate(PROMPTS)]),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("newline", "encoding"),
    [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16"), ("\r", "cp1252"), ("\n", "utf-16-be")],
)
def test_files_as_people_save_them(tmp_path, name, newline, encoding):
    assert prompts(tmp_path, name, FILES[name].replace("\n", newline).encode(encoding)) == PROMPTS


cells = st.text(st.characters(exclude_categories=("Cs", "Cc")) | st.sampled_from(',;"\n\t|'), max_size=12)


@pytest.mark.slow
@given(rows=st.lists(st.tuples(cells, cells), min_size=1, max_size=5), delimiter=st.sampled_from(",;\t"))
def test_any_table_round_trips(tmp_path, rows, delimiter):
    content = table([["note", "prompt", "n"], *([*row, n] for n, row in enumerate(rows))], delimiter)
    expected = [prompt if "\n" in prompt.strip() else prompt.strip() for _, prompt in rows]
    assert [item.context for item in read(tmp_path, "a.csv", content)] == expected


def test_a_prompt_that_mentions_a_column_name_is_not_a_header(tmp_path):
    rows = ["Hello", "Given some input, text, and more", "Rewrite, prompt, please"]
    assert prompts(tmp_path, "a.csv", "\n".join(["prompt", *rows])) == rows
    assert prompts(tmp_path, "a.csv", "kind,text\nprompt,Hello\nprompt,Bye\n") == ["Hello", "Bye"]


@given(
    content=st.binary(max_size=60)
    | st.lists(st.sampled_from([*'",;\n\r[]{}:1 ', "prompt", '"messages"'])).map("".join),
    name=st.sampled_from(["a.txt", "a.csv", "a.jsonl"]),
)
def test_any_file_gives_items_or_a_message(tmp_path, content, name):
    try:
        items = read(tmp_path, name, content)
    except InputError as error:
        assert name in str(error)
    else:
        assert all(item.problem or item.context.strip() for item in items)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,prompt\n1,Hi\n2,Hello, world\n", "line 3: the row has 3 cells"),
        ("a.csv", 'id,prompt\n1,"Hi\n2,Hello\n', "line 2: a quoted cell"),
        ("a.csv", "\nid,words\n1,Hi\n", "line 2: no column is named 'prompt'"),
        ("a.csv", "prompt,Prompt\na,b\n", "line 1: two columns"),
        ("a.json", '[\n"a",\n"b"\n"c"]', "line 4"),
        ("a.txt", "Où ça ?\n".encode() + "café\n".encode("cp1252"), "line 2: this is not text, or it mixes"),
        ("a.csv", "id,type,body\n1,question,Why?\n2,question,How?\n", "line 1: no column is named 'prompt'"),
        ("a.txt", "Café au lait\0\nHello, world\nThird one\n", "line 1: this is not text"),
        ("a.xlsx", b"PK", "cannot be read as a workbook"),
        ("a.parquet", b"PAR1", "cannot be read as Parquet"),
        ("a.xls", b"", "Save it as CSV"),
        ("a.txt.gz", gzip.compress(b"Hello\n" * 99, mtime=0)[:-9], "cut short"),
        ("a.txt", "Hello\n今天下雨".encode()[:-1], "line 2: .*cut in the middle of a character"),
    ],
)
def test_an_ambiguous_file_names_the_line_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


def test_a_bad_line_of_jsonl_is_its_own_problem(tmp_path):
    lines = [
        '{"prompt": "cut',
        '" keep spaces "',
        '{"messages": [{"role": "User", "content": "Hi"}]}',
        '{"prompt": 5}',
        "{}",
    ]
    items = read(tmp_path, "a.jsonl", "\n".join(lines))
    assert [(item.line, bool(item.problem)) for item in items] == [
        (1, True),
        (2, False),
        (3, False),
        (4, True),
        (5, True),
    ]
    assert (items[1].prompt, items[2].messages[0].role) == (" keep spaces ", "user")


@pytest.mark.parametrize(
    "texts", [['"Later', "Win a car", 'A 20"', "Bye"], ['"Well" he said', "Bye"], ["Hi", '"Never closed']]
)
def test_a_quote_in_a_plain_tsv_file_is_a_character(tmp_path, texts):
    assert prompts(tmp_path, "a.tsv", "label\ttext\n" + "".join(f"x\t{text}\n" for text in texts)) == texts


def test_the_users_columns_are_handed_on_unchanged(tmp_path):
    (item,) = read(tmp_path, "a.csv", ",text,n,n,\n0,Hi , 007,-1.50,note\n")
    assert item.prompt == "Hi"
    assert list(item.columns.values()) == ["0", "Hi ", " 007", "-1.50", "note"]
    assert [getattr(name, "heading", name) for name in item.columns] == ["", "text", "n", "n", ""]


def test_options_settle_a_file(tmp_path):
    assert prompts(tmp_path, "a.csv", "id,Words\n1,Hi\n", column="words") == ["Hi"]
    assert prompts(tmp_path, "a.csv", "one, two\u2028three\n", file_format="text") == ["one, two\u2028three"]


@pytest.mark.parametrize(
    ("name", "layout"), [("a.txt", "{}\nHi\n"), ("a.jsonl", '{{"prompt": "{}"}}\n{{"prompt": "Hi"}}\n')]
)
def test_a_huge_line_is_refused_alone_and_is_not_copied(tmp_path, name, layout):
    (tmp_path / name).write_text(layout.format("x" * 40_000_000))
    huge, short = read_items(None, tmp_path / name)
    assert ("over the limit" in huge.problem, len(repr(huge)) < 1000, short.prompt, short.line) == (True, True, "Hi", 2)


def test_a_huge_row_of_a_table_names_its_line(tmp_path):
    (tmp_path / "a.csv").write_text(f"id,prompt\n1,Hi\n2,{'x' * 40_000_000}\n")
    with pytest.raises(InputError, match="line 3: a row can have"):
        list(read_items(None, tmp_path / "a.csv"))


@pytest.mark.parametrize(
    "rows",
    [
        "question,answer\nHi,2\nHo,5\nTotal,7",
        "text;price\nHi;1,50\nHo;2,25\n;\nSumme:;3,75\n;",
        "text,label\nHi,a\nHo,b\nGrand Total,2",
        "text,label\nHi,a\nHo,b\nTOTAL,",
        "id,prompt,mean\n1,Hi,3\n2,Ho,4\nTotal,,3.5",
    ],
)
def test_a_closing_row_of_totals_is_left_out_with_one_notice(tmp_path, rows):
    (tmp_path / "a.csv").write_text(rows)
    items = read_items(None, tmp_path / "a.csv")
    assert [notice.code for notice in items.survey().notes].count("totals_skipped") == 1
    assert [item.prompt for item in items] == ["Hi", "Ho"]
    assert [notice.code for notice in items.notes] == ["totals_skipped"]


@pytest.mark.parametrize(
    "rows",
    [
        "prompt\nHi\nHo\nTotal",
        "text,expected\nHi,Hallo\nBye,Tschüss\nTotal,Summe",
        "text,syllables\nHello,2\nBanana,3\nTotal,2",
        "text,label\nHi,0\nHo,1\nTotal,1",
        "text,id\nHi,1\nHo,2\nTotal,3",
        "text,note\nHi,a\nHo,b\nTotal,",
        "text,label\nHi,\nHo,b\nTotal,",
        "text,n\nHi,2\nHo,5\nTotal,7\nBye,1",
        "id,text,n\n1,Hi,2\n2,Ho,5\n3,Total,7",
    ],
)
def test_a_prompt_that_is_the_word_total_is_kept(tmp_path, rows):
    found = prompts(tmp_path, "a.csv", rows)
    assert (len(found), found[2]) == (rows.count("\n"), "Total")


def test_a_last_case_is_kept_if_others_begin_with_the_same_word(tmp_path):
    rows = "operation,a,b,expected\nsum,3,4,7\nsum,2,5,7\nsum,5,1,6"
    found = prompts(tmp_path, "a.csv", rows, template="{{operation}} {{a}} {{b}}")
    assert found == ["sum 3 4", "sum 2 5", "sum 5 1"]


def test_an_item_that_is_read_again_does_not_get_its_picture_twice(tmp_path):
    PIL.Image.new("RGB", (8, 8)).save(tmp_path / "dot.png")
    (item,) = read_items(read(tmp_path, "a.csv", "prompt,image\nWhat is it?,dot.png\n"), None)
    assert (item.problem, len(item.messages[0].images)) == (None, 1)
