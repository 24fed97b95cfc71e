import csv
import gzip
import json
import zipfile
from datetime import datetime

import openpyxl
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from tokenpace import InputError, Settings
from tokenpace.engine.datasets.layouts import to_item
from tokenpace.engine.datasets.reader import read_items


def chat(*texts, role="role", content="content", names=("user", "assistant")):
    return [{role: names[turn % 2], content: text} for turn, text in enumerate(texts)]


PARTS = [{"type": "text", "text": "Name "}, {"type": "text", "text": "a bird."}]
LAYOUTS = {
    "MT-Bench": (
        {"question_id": "81", "category": "writing", "turns": ["Name a bird.", "And another."]},
        {"messages": ["user: Name a bird."], "follow_ups": ("And another.",), "id": "81"},
    ),
    "ShareGPT": (
        {
            "id": "x",
            "conversations": chat("Hi", "Yes?", "Bye", "Bye.", role="from", content="value", names=("human", "gpt")),
        },
        {"messages": ["user: Hi", "assistant: Yes?", "user: Bye"], "expected": "Bye.", "id": "x"},
    ),
    "Alpaca": (
        {"instruction": "Shorten it.", "input": "A long day", "output": "A day", "text": "Below is… A day"},
        {"prompt": "Shorten it.\n\nA long day", "expected": "A day"},
    ),
    "Alpaca, no input": ({"instruction": "Sing.", "input": "", "output": "La"}, {"prompt": "Sing.", "expected": "La"}),
    "GSM8K": ({"question": "2 + 2?", "answer": "Add.\n#### 4"}, {"prompt": "2 + 2?", "expected": "Add.\n#### 4"}),
    "SQuAD": ({"Question": "Who?", "Context": "Ada ran."}, {"prompt": "Ada ran.\n\nWho?"}),
    "fine-tuning": (
        {"messages": chat("Name a bird.", "A wren.")},
        {"messages": ["user: Name a bird."], "expected": "A wren."},
    ),
    "API messages": (
        {"messages": [{"role": "developer", "content": PARTS[:1]}, {"role": "user", "content": PARTS}]},
        {"messages": ["system: Name ", "user: Name a bird."]},
    ),
    "OpenAI batch": (
        {
            "custom_id": "r1",
            "url": "/v1/chat/completions",
            "body": {"model": "m", "messages": chat("Hi"), "max_completion_tokens": 9},
        },
        {"messages": ["user: Hi"], "id": "r1", "settings": {"max_tokens": 9}},
    ),
    "own settings": (
        {"id": "q", "System prompt": "Be kind.", "prompt": "Hi", "max_tokens": 2, "temperature": 0, "stop": ["."]},
        {
            "messages": ["system: Be kind.", "user: Hi"],
            "id": "q",
            "settings": {"max_tokens": 2, "temperature": 0, "stop": ["."]},
        },
    ),
    "code": ({"prompt": '    x = "a"  \n    y = 2\n'}, {"prompt": '    x = "a"  \n    y = 2\n'}),
}


def save(path, rows):
    table = [
        list(rows[0]),
        *([json.dumps(v) if isinstance(v, list | dict) else v for v in row.values()] for row in rows),
    ]
    if path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in table:
            book.active.append(row)
        book.save(path)
    else:
        with (gzip.open if path.suffix == ".gz" else open)(path, "wt", encoding="utf-8", newline="") as file:
            if ".csv" in path.suffixes:
                csv.writer(file).writerows(table)
            else:
                file.write(json.dumps(rows) if ".json" in path.suffixes else "\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "jsonl.gz", "csv.gz", "xlsx", "parquet"])
def test_every_layout_reads_the_same_in_every_format(tmp_path, suffix):
    usual = {
        "prompt": None,
        "messages": [],
        "problem": None,
        "follow_ups": (),
        "id": None,
        "expected": None,
        "settings": {},
    }
    for name, (row, expected) in LAYOUTS.items():
        first, second = read_items(None, save(tmp_path / f"a.{suffix}", [row, row]))
        for item in (first, second):
            found = vars(item) | {"messages": [f"{message.role}: {message.content}" for message in item.messages]}
            assert {key: found[key] for key in usual} == usual | expected, name


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "xlsx", "parquet"])
def test_what_is_ambiguous_is_refused_until_a_column_is_named(tmp_path, suffix):
    path = save(tmp_path / f"a.{suffix}", [{"text": "A", "question": "B", "My words": "C"}])
    with pytest.raises(InputError, match=r"any of 'text', 'question'.*Name the column"):
        read_items(None, path).survey()
    (item,) = read_items(None, path, "my words")
    assert (item.prompt, item.columns) == ("C", {"text": "A", "question": "B", "My words": "C"})
    with pytest.raises(InputError, match="'nothing'"):
        read_items(None, path, "nothing").survey()


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"prompt": "a", "messages": chat("b")}, "any of 'messages', 'prompt'"),
        ({"question": None, "answer": "a"}, "The prompt is empty"),
        ({"prompt": "a", "max_tokens": "many"}, "max_tokens: .* rename it"),
        ({"body": {"messages": chat("a"), "n": 3}}, "'n', which cannot be obeyed"),
        ({"messages": chat("a"), "tools": [{}]}, "name: field required"),
        ({"messages": chat("a", "b")[1:]}, "no turn of the user's"),
        ({"messages": chat([{"type": "image_url"}])}, "neither text nor"),
        ({"system": "a", "messages": chat("b", "c", names=("system", "user"))}, "two system prompts"),
    ],
)
def test_a_row_that_cannot_be_obeyed_says_why(row, problem):
    with pytest.raises(InputError, match=problem):
        read_items([row], None).survey()


KEYS = st.sampled_from(
    [
        "prompt",
        "messages",
        "turns",
        "body",
        "role",
        "content",
        "system",
        "stop",
        "text",
        "input",
        "instruction",
        "response_format",
        "tools",
        "tool_calls",
        "function",
        "name",
    ]
)
LEAVES = st.none() | st.floats() | st.sampled_from(["", "a", "user", "assistant", "[", "[1]", "{1: 2}", "\udc80"])


@given(st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3)))
def test_any_value_gives_a_prompt_or_a_problem(value):
    item = to_item(value, 1)
    assert item.problem or item.prompt or item.messages
    assert next(iter(read_items([item], None))) is item


def test_one_sheet_with_prompts_is_found_and_two_are_refused(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    book.active.append(["Read me first"])
    for row in (["Our tests"], [], ["n", "Prompt"], [1, "Hi"], [], [2, 42]):
        (book["Rows"] if "Rows" in book else book.create_sheet("Rows")).append(row)
    book.save(path)
    assert [(item.line, item.prompt) for item in read_items(None, path)] == [(4, "Hi"), (6, "42")]
    book.create_sheet("More").append(["prompt"])
    book.save(path)
    with pytest.raises(InputError, match="sheets Rows, More"):
        read_items(None, path)


@pytest.mark.parametrize("suffix", ["jsonl.gz", "xlsx", "parquet"])
def test_a_limit_holds_for_what_a_file_unpacks_to(tmp_path, suffix):
    path = save(tmp_path / f"a.{suffix}", [{"prompt": f"{n} {'a' * 1000}"} for n in range(200)])
    assert path.stat().st_size < 100_000
    with pytest.raises(InputError, match="over the limit of 100 kB"):
        list(read_items(None, path, max_bytes=100_000))
    assert read_items(None, path, max_bytes=10**6).survey().total == 200


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_the_users_columns_keep_their_types(tmp_path, suffix):
    row = {"text": " Hi", "n": 7, "share": -1.5, "ok": True, "day": datetime(2031, 9, 4), "code": "007", "none": None}
    (item,) = read_items(None, save(tmp_path / f"a.{suffix}", [row]))
    assert [(type(cell), cell) for cell in item.columns.values()] == [(type(cell), cell) for cell in row.values()]


def test_a_file_that_unpacks_to_too_much_is_refused_before_it_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenpace.engine.datasets.reader.MAX_UNPACKED_BYTES", 10**6)
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", "a" * 2 * 10**6)
    with pytest.raises(InputError, match=r"over the limit of 1 MB.*Save it as CSV"):
        read_items(None, tmp_path / "a.xlsx")
    rows = [{"prompt": "a" * 10**5}] * 20
    with pytest.raises(InputError, match=r"over the limit of 1 MB.*Unpack it"):
        read_items(None, save(tmp_path / "a.csv.gz", rows))
    assert read_items(None, save(tmp_path / "a.csv", rows)).survey().total == 20


@pytest.mark.parametrize(
    ("length", "temperature"),
    [
        ("2000", "0.5"),
        ("2,000", "0,5"),
        ("2.000", "0,500"),
        ("2000.0", ".5"),
        ("2\u00a0000", "0.5"),
        ("2'000.00", "0.5"),
    ],
)
def test_settings_as_spreadsheets_write_them(length, temperature):
    item = to_item({"prompt": "Hi", "max_tokens": length, "temperature": temperature}, 1)
    assert item.settings == {"max_tokens": 2000, "temperature": 0.5}


def test_a_fine_tuning_row_with_tools():
    call = {"type": "function", "function": {"name": "ring", "arguments": '{"who": "Ada"}'}}
    calling, answered = {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Busy"}
    tool = {"type": "function", "function": {"name": "ring", "strict": True}}
    row = {"messages": [*chat("Ring Ada"), calling, answered, calling], "tools": [tool], "tool_choice": tool}
    item = to_item(row, 1)
    request = item.request(Settings())
    assert (request.tools[0].name, request.forced_tool, request.messages[1].tool_calls[0].name) == ("ring",) * 3
    assert (item.expected, request.messages[-1].role) == ([{"name": "ring", "arguments": {"who": "Ada"}}], "tool")
    assert json.dumps(item.identity()) == json.dumps(to_item(row, 2).identity())
