import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenpace import EvalRequest, InputError
from tokenpace.engine.datasets.answers import survey_answers
from tokenpace.engine.datasets.cases import CaseReader, CaseSpec
from tokenpace.engine.datasets.templates import PromptTemplate, only_names_columns
from tokenpace.engine.measures.checks.case_set import CaseSet

SHOWN = "Which swims?\nA. cat\nB. eel\nC. owl\nAnswer:"
ANIMALS = ["cat", "eel", "owl"]
SPANS = [{"text": "Ada", "answer_start": 0}, {"text": "Ada L", "answer_start": 0}]
SQUAD = {"context": "Ada L ran.", "question": "Who?"}
PUBLISHED = {
    "mmlu.jsonl": ({"question": "Which swims?", "subject": "x", "choices": ANIMALS, "answer": 1}, SHOWN, "eel"),
    "mmlu.csv": ("question,A,B,C,answer\nWhich swims?,cat,eel,owl,B\n", SHOWN, "eel"),
    "arc.jsonl": (
        {"question": "Which swims?", "choices": {"text": ANIMALS, "label": ["1", "2", "3"]}, "answerKey": "2"},
        "Which swims?\n1. cat\n2. eel\n3. owl\nAnswer:",
        "eel",
    ),
    "arc-nested.jsonl": (
        {
            "question": {
                "stem": "Which swims?",
                "choices": [{"text": text, "label": label} for text, label in zip(ANIMALS, "ABC", strict=True)],
            },
            "answerKey": "B",
        },
        SHOWN,
        "eel",
    ),
    "hellaswag.jsonl": ({"ind": 4, "ctx": "Which swims?", "endings": ANIMALS, "label": "1"}, SHOWN, "eel"),
    "bbh.json": ({"canary": "x", "examples": [{"input": "Is it?", "target": "No"}]}, "Is it?", "No"),
    "squad.jsonl": (SQUAD | {"answers": {"text": ["Ada"], "answer_start": [0]}}, "Ada L ran.\n\nWho?", ["Ada"]),
    "squad.json": (
        {"version": "1", "data": [{"paragraphs": [{"context": "Ada L ran.", "qas": [SQUAD | {"answers": SPANS}]}]}]},
        "Ada L ran.\n\nWho?",
        ["Ada", "Ada L"],
    ),
    "evals.jsonl": ({"input": [{"role": "user", "content": "Where?"}], "ideal": ["a", "b"]}, "Where?", ["a", "b"]),
    "promptfoo.csv": ("prompt,__expected1,__expected2\nHi,contains:a,is-json\n", "Hi", ["contains:a", "is-json"]),
    "objects.csv": ('text,expected\nHi,"{""a"": null}"\n', "Hi", {"a": None}),
}


def read_cases(file=None, **fields):
    reader = CaseReader(CaseSpec(file=file, **fields))
    return list(reader.under(next(iter(reader.variants))))


def saved(folder, name, content):
    text = content if isinstance(content, str) else json.dumps(content, indent=1 if name.endswith(".json") else None)
    (folder / name).write_text(text, encoding="utf-8")
    return folder / name


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_layout_is_read_with_no_options(tmp_path, name):
    content, prompt, expected = PUBLISHED[name]
    (case,) = CaseSet(EvalRequest(file=saved(tmp_path, name, content))).under()
    assert (case.item.context, case.expected) == (prompt, expected)


@pytest.mark.parametrize("prompts", [(), "{{ctx}}"])
def test_a_bare_question_gets_its_options_unless_they_are_ranked(prompts):
    rows = [{"ctx": "Which swims?", "endings": ANIMALS, "label": 1}]
    (written,), (ranked,) = (read_cases(cases=rows, prompts=prompts, check=check) for check in (None, "choice"))
    assert written.item.prompt == SHOWN
    assert (ranked.item.prompt, ranked.choices, ranked.expected) == ("Which swims?", tuple(ANIMALS), "eel")


@pytest.mark.parametrize(
    ("answers", "expected"),
    [(["1", "1"], ["2", "y"]), (["1", "3"], ["1", "z"]), (["3", "x"], ["3", "x"]), (["b", "A"], ["2", "x"])],
)
def test_the_right_options_are_read_in_one_way_for_the_whole_file(answers, expected):
    rows = [{"question": "?", "choices": c, "answer": a} for c, a in zip(["1|2|3", "x|y|z"], answers, strict=True)]
    assert [case.expected for case in read_cases(cases=rows)] == expected


@pytest.mark.parametrize(
    ("column", "answers", "kind"),
    [
        ("label", ["a", "b"], "labels"),
        ("answer", ["Yes", "no", "yes", "No"], "labels"),
        ("label", [0, 1], "labels"),
        ("answer", [4, 4, 5, 5], "numbers"),
        ("answer", ["$4.50", "12%", "x\n#### 3"], "numbers"),
        ("answer", ["Lima", "4", "4", "green"], "short_answers"),
        ("answer", ["2031-09-04", "007"], "short_answers"),
        ("answer", [{"a": 1}, '{"b": 2}'], "objects"),
        ("answer", ["word " * 20], "free_text"),
        ("answer", [None, ""], "none"),
    ],
)
def test_the_kind_of_task_follows_from_the_answers(column, answers, kind):
    assert survey_answers(read_cases(cases=[{"text": "?", column: each} for each in answers])).kind == kind


def test_a_cases_key_follows_its_content_alone():
    rows = [{"id": 1, "text": "a", "label": "x"}, {"id": 2, "text": "b", "label": "x"}]
    first, second = (case.key for case in read_cases(cases=rows))
    assert first != second
    assert read_cases(cases=[rows[1] | {"id": 9, "note": "new"}], prompts="Is {{text}}?")[0].key == second
    assert read_cases(cases=[rows[1] | {"label": "y"}])[0].key != second
    assert [(case.number, case.id, case.key) for case in read_cases(cases=rows, only=[1])] == [(0, 2, second)]


@given(cell=st.lists(st.sampled_from(["{{", "}}", "{%", "7*7", "<b>", "&", "\n", " "])).map("".join))
def test_a_cells_text_stays_text(cell):
    assert PromptTemplate("<{{ Ticket_text }}>").render({"ticket text": cell}) == f"<{cell}>"


@pytest.mark.parametrize("heading", ["Ticket text", "e-mail", "Price (USD)", "2031", "Why?", "Größe in cm", "Q1: name"])
def test_a_template_names_a_column_as_its_heading_does(tmp_path, heading):
    file = saved(tmp_path, "a.csv", f"n,{heading}\n1,hi\n")
    (case,) = read_cases(file, prompts=f"<{{{{{heading}}}}} {{{{ {heading} | upper }}}}>")
    assert case.item.prompt == "<hi HI>"


def test_headings_that_differ_only_in_a_symbol_are_different_columns():
    assert PromptTemplate("{{Price (€)}} {{Price ($)}}").render({"Price ($)": 1, "Price (€)": 2}) == "2 1"


def test_a_template_still_runs_jinja():
    template = PromptTemplate("{{ a if b else c }} {{ d.e }} {{ n - 1 }} {{- c|upper }}")
    assert template.render({"a": "x", "b": "", "c": "y", "d": {"e": "z"}, "n": 3}) == "y z 2Y"


def test_only_plain_templates_count_as_plain():
    assert only_names_columns('Reply as {"a": 1}: {{text}} {{ Ticket text }}')
    assert not any(map(only_names_columns, ["{{text|center(9)}}", "{% if a %}{% endif %}", "{{ a.b }}", "{{{{a}}"]))


def test_a_column_that_a_template_or_the_check_uses_is_no_setting():
    row = {"Temperature": 451, "system": "printer", "max_tokens": 3}
    (case,) = read_cases(cases=[row], prompts="It is {{temperature}}", expected="system")
    assert (case.item.prompt, case.item.settings, case.expected) == ("It is 451", {"max_tokens": 3}, "printer")


ROWS = "id,text,label\n1,Hi,a\n2,Bye,b\n"
CHOSEN = "question,choices,answer\n?,a|b,{}\n?,c|d,{}\n"
NESTED = '{"question": {"title": "Hi"}, "answer": "a"}'
# Each refusal comes with the file and the fields that following its advice gives.
REFUSALS = [
    (ROWS + "3,,a\n", {}, "a.csv, line 4: The prompt is empty", ROWS, {}),
    (ROWS + '3,"Hm,a\n', {}, 'line 4: a quoted cell.*as ""', ROWS + '3,"""Hm",a\n', {}),
    (ROWS + "3,So, then,a\n", {}, "line 4: .*Put quotes around", ROWS + '3,"So, then",a\n', {}),
    ("id,words,label\n1,Hi,a\n", {}, "name the column that holds", None, {"column": "words"}),
    ("text,input,label\nHi,Ho,a\n", {}, "could be any of 'text', 'input'", None, {"column": "input"}),
    (NESTED, {}, "such as {{question.title}}", None, {"prompts": "{{question.title}}"}),
    ('{"a": [{"text": "x"}], "b": [{"text": "y"}]}', {}, "Keep one", '{"a": [{"text": "x"}]}', {}),
    (ROWS, {"prompts": ["{{text}}", "One\n{{text"]}, "Prompt B has braces .* line 2", None, {"prompts": "{{text}}"}),
    (ROWS, {"prompts": "{{text}} {{txet}}"}, "'txet', and the columns are id, text", None, {"prompts": "{{text}}"}),
    (ROWS, {"prompts": "{{My text}}"}, "no column of a.csv: line 1 has 'id, text", None, {"prompts": "{{text}}"}),
    (ROWS, {"prompts": "Label: {text}"}, "names no column", None, {"prompts": "Label: {{text}}"}),
    (ROWS, {"prompts": "{{text.__class__.__mro__}}"}, "unsafe", None, {}),
    (ROWS, {"expected": "truth"}, "'truth' is absent", None, {"expected": "label"}),
    (ROWS, {"check": "fuzzy"}, "no check 'fuzzy'. Choose from auto, label", None, {"check": "label"}),
    (ROWS, {"check": "number"}, "line 2: .* not one number", "text,label\nHi,1234.5\n", {"check": "number"}),
    ("text,answer\nHi,2\nHo,#DIV/0!\n", {}, "line 3: .* spreadsheet's error", "text,answer\nHi,2\nHo,0\n", {}),
    (ROWS + "3,So,(\n", {"check": "regex"}, "line 4: .* not a regular expression", ROWS, {"check": "regex"}),
    ('text,label\nHi,"{""a"": 1}"\n', {"check": "exact"}, "Use the check 'json'", None, {"check": "json"}),
    ("text,__expected\nHi,contains:a\n", {"check": "exact"}, "Leave the check out", None, {}),
    (CHOSEN.format("0", "d"), {}, "line 3: .*Give every answer as a letter", CHOSEN.format("A", "B"), {}),
    ("text,label\nHi,a\n", {"check": "choice"}, "List the answers", None, {"check": "choice", "choices": ["a", "b"]}),
    (
        ROWS,
        {"check": "choice", "choices": ["a", "c"]},
        "line 3: .*Add it",
        None,
        {"check": "choice", "choices": [*"abc"]},
    ),
    (ROWS, {"check": "choice", "settings": {"max_tokens": 3}}, "cannot obey max_tokens", None, {"check": "choice"}),
    (ROWS, {"check": "tool"}, "line 2: .* needs tools", None, {"check": "tool", "tools": [{"name": "a"}]}),
    (ROWS, {"tools": "[{"}, "a tool, or a call of one, is a JSON object", None, {"tools": '[{"name": "a"}]'}),
    ("text,label,answer\nHi,a,b\n", {}, "could be 'answer' or 'label'", None, {"expected": "label"}),
    (
        "text,truth\nHi,a\n",
        {"min_accuracy": 0},
        "No case has an expected",
        None,
        {"min_accuracy": 0, "expected": "truth"},
    ),
    ("text,label\n", {}, "no cases", ROWS, {}),
]


@pytest.mark.parametrize(("content", "fields", "message", "repaired", "advised"), REFUSALS)
def test_a_refusals_advice_works(tmp_path, content, fields, message, repaired, advised):
    name = "a.json" if content.startswith("{") else "a.csv"
    with pytest.raises(InputError, match=message):
        CaseSet(EvalRequest(file=saved(tmp_path, name, content), **fields))
    assert CaseSet(EvalRequest(file=saved(tmp_path, name, repaired or content), **advised)).count


@pytest.mark.parametrize(
    ("name", "row", "prompt", "expected"),
    [
        ("a.csv", "Which swims?,cat,eel,owl,B", SHOWN, "eel"),
        ("a.tsv", "ham\tSee you soon, then", "See you soon, then", "ham"),
        ("a.csv", "Is it raining?;no", "Is it raining?", "no"),
    ],
)
def test_the_header_that_a_refusal_suggests_works(tmp_path, name, row, prompt, expected):
    with pytest.raises(InputError, match="add a first line") as refusal:
        read_cases(saved(tmp_path, name, f"{row}\n"))
    (case,) = read_cases(saved(tmp_path, name, f"{str(refusal.value).rpartition('such as: ')[2]}\n{row}\n"))
    assert (case.item.context, case.expected) == (prompt, expected)
