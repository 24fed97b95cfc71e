import csv
import json
import os
from datetime import datetime

import openpyxl
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.runs import make_run
from tokenpace import Batch, InputError
from tokenpace.engine.datasets.reader import PromptSurvey
from tokenpace.engine.studies.batch.output import OutputFile, check_output, read_rows
from tokenpace.engine.studies.batch.records import BatchRecord
from tokenpace.engine.studies.batch.spreadsheet import csv_cell


def record(index, reply="ok", /, **columns):
    """A reply of None makes a failed row."""
    run = None if reply is None else make_run(text=reply, finish_reason="eos")
    return BatchRecord(index, None, "Hi", 1, "job", run, "It failed." if run is None else None, columns=columns)


def write(path, records, **fields):
    batch = Batch(output=path, **(fields or {"prompts": "Hi"}))
    check_output(batch)
    output = OutputFile(batch, PromptSurvey(columns=dict.fromkeys(records[0].columns)))
    earlier = list(output.read_back()) if batch.resume else []
    for each in records:
        output.write(each)
    output.close()
    return earlier


def table(path):
    if path.suffix == ".xlsx":
        return [list(row) for row in openpyxl.load_workbook(path).active.values]
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_a_workbook_has_the_inputs_columns_typed_then_the_reply_and_its_fields(tmp_path):
    when, replies = datetime(2026, 3, 4, 5, 6), ['{"city": "Oslo", "text": 2, "wind": {"kmh": 3.5}}', "No idea"]
    own = {"text": "Hi", "reply": "mine", "code": "12", "amount": -1.5, "paid": True, "when": when}
    write(tmp_path / "o.xlsx", [record(index, reply, **own) for index, reply in enumerate(replies)])
    assert table(tmp_path / "o.xlsx") == [
        [*own, "model_reply", "city", "reply_text", "wind.kmh"],
        [*own.values(), replies[0], "Oslo", 2, 3.5],
        [*own.values(), "No idea", None, None, None],
    ]


def test_an_object_that_one_reply_quotes_in_prose_adds_no_column(tmp_path):
    write(tmp_path / "o.xlsx", [record(0, 'Write {"a": 1} there.'), record(1, "Yes.")])
    assert table(tmp_path / "o.xlsx")[0] == ["prompt", "reply"]


def test_a_csvs_column_becomes_numbers_only_if_every_cell_reads_the_same(tmp_path):
    rows = [{"price": "-1.50", "zip": "02134", "card": "4" * 16}, {"price": "", "zip": "90210", "card": "1"}]
    write(tmp_path / "o.xlsx", [record(index, **row) for index, row in enumerate(rows)], file="in.csv")
    assert table(tmp_path / "o.xlsx")[1:] == [[-1.5, "02134", "4" * 16, "ok"], [None, "90210", "1", "ok"]]
    assert openpyxl.load_workbook(tmp_path / "o.xlsx").active["A2"].number_format == "0.00"


def test_no_cell_of_a_workbook_is_a_formula_or_breaks_it(tmp_path):
    replies = ["=1+1", "#N/A", '{"=key": "=SUM(A1)"}', "\x1b[2J", "x" * 40_000, '{"n": NaN, "big": 1e999}']
    write(tmp_path / "o.xlsx", [record(index, reply, **{"=a": "=b"}) for index, reply in enumerate(replies)])
    cells = [cell for row in openpyxl.load_workbook(tmp_path / "o.xlsx").active for cell in row if cell.value]
    assert {cell.data_type for cell in cells} == {"s"}
    first, second, _, _, long, _ = (row[1] for row in table(tmp_path / "o.xlsx")[1:])
    assert (first, second) == ("=1+1", "#N/A")
    assert long.endswith("[cut to fit a cell]")


@given(st.text("=+-@\t\r\n ,.\"'a1(", max_size=6))
@example("-1+1")
def test_no_csv_cell_can_run_as_a_formula(text):
    cell = csv_cell(text)
    assert cell in (text, f"'{text}")
    if cell.lstrip().startswith(tuple("=+-@")) or cell.startswith(("\t", "\r")):
        assert cell.strip(" ")[1:].replace(",", "").replace(".", "").isdigit(), "only a number may go unguarded"


@pytest.mark.parametrize("number", ["-1.50", "+7", "-1,5", "-1,234.50", "-2e-3", "-5%"])
def test_a_plain_number_gets_no_apostrophe(number):
    assert csv_cell(number) == number


def test_a_brief_csv_keeps_the_users_names_and_says_the_prompt_once(tmp_path):
    records = [record(0, "-1.50", text="Hi"), record(1, None, text="Hi")]
    write(tmp_path / "o.csv", records, prompts="Hi", brief=True)
    assert table(tmp_path / "o.csv") == [["text", "reply", "message"], ["Hi", "-1.50", ""], ["Hi", "", "It failed."]]


@pytest.mark.parametrize("name", ["o.jsonl", "o.csv", "o.xlsx"])
def test_a_resumed_output_has_its_failed_rows_replaced_in_place(tmp_path, name):
    path = tmp_path / name
    write(path, [record(0, None), record(1, "two\nlines"), record(2, None)])
    earlier = write(path, [record(0, "one"), record(2, "three"), record(3, "four")], prompts="Hi", resume=True)
    assert [written.failed for written in earlier] == [True, False, True]
    assert [row["text"] for row in read_rows(path)] == ["one", "two\nlines", "three", "four"]
    if name == "o.xlsx":
        assert [row[1] for row in table(path)] == ["reply", "one", "two\nlines", "three", "four"]


def test_a_workbook_is_neither_overwritten_unasked_nor_resumed_once_edited(tmp_path):
    write(path := tmp_path / "o.xlsx", [record(0)])
    os.utime(path, (later := path.stat().st_mtime + 60, later))
    with pytest.raises(InputError, match="was edited"):
        write(path, [record(1)], prompts="Hi", resume=True)
    path.unlink()  # as a kill leaves it
    with pytest.raises(InputError, match="exists"):
        write(path, [record(0)])
    write(path, [record(1)], prompts="Hi", resume=True)
    assert len(table(path)) == 3


def test_a_stored_brief_csv_resumes_with_its_own_columns(tmp_path):
    columns = ["id", "input_text", "text", "finish_reason", "message", "length", "index", "context", "seed", "job"]
    with (path := tmp_path / "o.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = [columns, [7, "'-1.50", "Old", "eos", "", 1, 0, "'-1.50", 1, "job"]]
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(rows)
    (earlier,) = write(path, [record(1, "New", id=8, text="Hi")], prompts="Hi", brief=True, resume=True)
    assert earlier.context == "-1.50"
    assert [row[:3] for row in table(path)] == [columns[:3], ["7", "'-1.50", "Old"], ["8", "Hi", "New"]]


def test_jsonl_holds_a_date_as_text(tmp_path):
    write(tmp_path / "o.jsonl", [record(0, when=datetime(2026, 3, 4))])
    assert json.loads((tmp_path / "o.jsonl").read_text())["columns"] == {"when": "2026-03-04 00:00:00"}
