import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenpace import EvalRequest, InputError
from tokenpace.engine.studies.evaluate.cases import CaseSet, built_in_cases
from tokenpace.engine.studies.evaluate.checks import make_check
from tokenpace.engine.studies.evaluate.variants import Variant, only_names_columns

RING = '[{"name": "ring", "arguments": {"who": "Ada"}}]'


def passes(check, reply, expected):
    return make_check(EvalRequest(cases=[], check=check)).judge(reply, expected)[0]


@pytest.mark.parametrize(
    ("check", "expected", "right", "wrong"),
    [
        ("exact", " Straße ", ["STRASSE\n"], ["Straße.", ""]),
        ("exact", 7, [" 7"], ["7.0"]),
        ("contains", "Bug ", ["It is a BUG."], ["b u g"]),
        ("regex", r"^\d{3}\b", ["404 it is"], ["It is 404"]),
        (r"regex:Team: (\w+)", "bug", ["Not billing. Team: Bug."], ["bug", "Team: billing, bug"]),
        (
            "number",
            "3 + 4 is 7\n#### 1,200",
            ["First 5, then $1200.00.", "It is 1,200"],
            ["1200 or 5", "1.200", "None"],
        ),
        ("number", -0.5, ["-.5", "So: −0.50", "-$0.5"], ["0.5", "1-0.5"]),
        (
            "json:a.b[1]",
            "Yes",
            ['{"a": {"b": [0, "yes"]}}', '```json\n{"a": {"b": [0, "Yes"]}}\n```'],
            ["Yes", '{"a": 1}'],
        ),
        ("json:$.n", "3", ['{"n": 3.0}', '{"n": "3"}'], ['{"n": true}', '{"n": 3']),
        ("json:ok", "FALSE", ['{"ok": false}'], ['{"ok": 0}', "{}"]),
        ("json:tag", '{"tag": "a", "why": "x"}', ['{"tag": "A"}'], ['{"tag": "x"}']),
        ("json", {"a": [1], "b": None}, ['{"b": null, "a": [1]}'], ['{"a": [1]}']),
        ("tool", "none", ["[]"], [RING]),
        ("tool", "ring", [RING], ["[]", RING.replace("ring", "Ring"), f"[{RING[1:-1]}, {RING[1:-1]}]"]),
        (
            "tool",
            '{"name": "ring", "arguments": {"who": "ada"}}',
            [RING],
            [RING.replace("Ada", "Bo"), RING.replace("who", "to")],
        ),
        (lambda reply, expected: len(reply) == expected, 2, ["ab"], ["abc"]),
    ],
)
def test_checks(check, expected, right, wrong):
    assert [passes(check, reply, expected) for reply in right + wrong] == [True] * len(right) + [False] * len(wrong)


@given(
    number=st.decimals(-(10**9), 10**9, places=2), grouped=st.booleans(), lead=st.sampled_from(["", "3 + 4 = ", "x: "])
)
def test_a_number_is_found_however_it_is_written(number, grouped, lead):
    reply = f"{lead}{number:{',' * grouped}f}."
    assert passes("number", reply, str(number)) and not passes("number", reply, str(number + 1))


@given(
    reply=st.lists(st.sampled_from([*'{}[]":,.-1 a', "NaN", "1e999", "٣"])).map("".join),
    check=st.sampled_from(["exact", "contains", "regex", "number", "json:a", "json:0", "json"]),
)
def test_any_reply_can_be_judged(reply, check):
    assert passes(check, reply, "1") in (True, False)


def test_a_pattern_that_never_ends_is_stopped(monkeypatch):
    monkeypatch.setattr("tokenpace.engine.studies.evaluate.checks.PATTERN_LIMIT_S", 0.01)
    with pytest.raises(InputError, match="Simplify"):
        passes("regex", "a" * 200 + "!", r"^(a|aa)+\1$")


@given(cell=st.lists(st.sampled_from(["{{", "}}", "{%", "7*7", "<b>", "&", "\n", " "])).map("".join))
def test_a_cells_text_stays_text(cell):
    assert Variant("<{{ Ticket_text }}>", "").render({"ticket text": cell}) == f"<{cell}>"


def test_only_plain_templates_count_as_plain():
    assert only_names_columns('Reply as {"a": 1}: {{text}} {{ more }}')
    assert not any(map(only_names_columns, ["{{text|center(9)}}", "{% if a %}{% endif %}", "{{ a.b }}", "{{{{a}}"]))


ROWS = "id,text,label\n1,Hi,a\n2,Bye,b\n"


@pytest.mark.parametrize(
    ("content", "fields", "message"),
    [
        (ROWS + "3,,a\n", {}, "a.csv, line 4: The prompt is empty"),
        (ROWS + '3,"Hm,a\n', {}, "line 4: a quoted cell"),
        (ROWS, {"prompts": ["{{text}}", "One\n{{text"]}, "Prompt B, line 2"),
        (
            ROWS,
            {"prompts": "{{text}} {{txet}}"},
            "line 2: The prompt names 'txet', and the columns are id, text, label",
        ),
        (ROWS, {"prompts": "Label: {text}"}, "names no column"),
        (ROWS, {"prompts": "{{text.__class__.__mro__}}"}, "unsafe"),
        (ROWS, {"expected": "truth"}, "'truth' is absent"),
        (ROWS, {"check": "fuzzy"}, "no check 'fuzzy'"),
        (ROWS, {"check": "number"}, "line 2: The expected answer 'a' is not one number"),
        (ROWS + "3,So,(\n", {"check": "regex"}, "line 4: .* not a regular expression"),
        (ROWS, {"check": "choice", "choices": ["a", "c"]}, "line 3: .* not among the listed"),
        (ROWS, {"check": "choice", "settings": {"max_tokens": 3}}, "cannot obey max_tokens"),
        (ROWS, {"check": "tool"}, "line 2: The check `tool` needs tools"),
        (ROWS, {"tools": "[{"}, "tools: a tool, or a call of one, is a JSON object"),
        ("text,label,answer\nHi,a,b\n", {}, "could be 'answer' or 'label'"),
        ("text\nHi\n", {"min_accuracy": 0}, "No case has an expected answer"),
        ("text,label\n", {}, "no cases"),
    ],
)
def test_bad_input_is_refused_with_its_line(tmp_path, content, fields, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        CaseSet(EvalRequest(file=tmp_path / "a.csv", **fields))


def test_a_column_that_a_template_or_the_check_uses_is_no_setting():
    row = {"Temperature": 451, "system": "printer", "max_tokens": 3}
    cases = CaseSet(EvalRequest(cases=[row], prompts="It is {{temperature}}", expected="system"))
    (case,) = cases.under("It is {{temperature}}")
    assert (case.item.prompt, case.item.settings, case.expected) == ("It is 451", {"max_tokens": 3}, "printer")


def test_a_rows_own_choices():
    rows = [
        {"question": "?", "choices": ["1", "2", "3"], "answer": 2},
        {"question": "?", "choices": "x | y", "answer": "B"},
        {"question": "?", "choices": '["1", "2"]', "answer": "1"},
    ]
    found = [(case.choices, case.expected) for case in CaseSet(EvalRequest(cases=rows, check="choice")).under("")]
    assert found == [(("1", "2", "3"), "3"), (("x", "y"), "y"), (("1", "2"), "1")]


def test_no_built_in_task_is_passed_by_repeating_it():
    assert CaseSet(EvalRequest()).checked == len(built_in_cases()) == 40
    assert not any(passes("contains", case["prompt"], case["expected"]) for case in built_in_cases())
