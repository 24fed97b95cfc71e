import json
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenpace import InputError
from tokenpace.engine.datasets.cases import CaseSpec
from tokenpace.engine.measures.checks.base import ModelOutput
from tokenpace.engine.measures.checks.case_set import CaseSet
from tokenpace.engine.measures.checks.summary import ScoreTally

TEAMS = ["billing", "bug", "account", "order", "order_status"]
TOOLS = [{"name": "ring"}, {"name": "wait"}]


def score(reply, expected, check=None, prompt="?", others=(), column="expected", **fields):
    rows = [{"prompt": prompt, column: each} for each in (expected, *others)]
    cases = CaseSet(CaseSpec(cases=rows, check=check, **fields))
    return cases.check.score(next(cases.under()), reply if isinstance(reply, ModelOutput) else ModelOutput(reply))


def assert_judged(right, wrong, expected, **options):
    assert [reply for reply in right if not score(reply, expected, **options).passed] == [], "these should pass"
    assert [reply for reply in wrong if score(reply, expected, **options).passed] == [], "these should fail"


@pytest.mark.parametrize(
    ("expected", "right", "wrong"),
    [
        (
            "Lima",
            [
                "Lima",
                "The capital of Peru is **Lima**.",
                "_Lima_",
                "No, Lima.",
                "It's Lima, not Cusco.",
                "首都是Lima。",
            ],
            [
                "Limassol",
                "It is not Lima.",
                "Lima or Cusco",
                "Cusco or Lima",
                "Lima, Cusco or Quito",
                "Lima? No, Quito.",
            ],
        ),
        ("Lima", ["Cusco was once.\nFinal answer: Lima"], ["Perhaps Lima. The answer is Quito.", "Lima is wrong."]),
        ("no", ["No.", "No it isn't", "The answer is no"], ["I know", "I have no idea", "Nobody"]),
        ("A", ["A", "(a)", "The answer is A.", "A) the first"], ["A dog", "It is a C.", "The answer is C."]),
        ("(B)", ["B", "So the answer is (B)."], ["(C)", "Bee"]),
        ("toxic", ["It is toxic"], ["non-toxic", "It isn't toxic", "nontoxic"]),
        ("北京", ["中国的首都是北京。"], ["首都不是北京。", "北京或上海"]),
        ("서울", ["서울입니다"], ["부산"]),
        ("Genève", ["Gene\u0300ve", "GENÈVE"], ["Geneve"]),
        ("it's", ["it’s"], ["its"]),
        ("the Blue Nile", ["Blue\u00a0Nile"], ["Nile"]),
        ("C", ["It is written in C."], ["C++", "C#"]),
        ("12 kg", ["It weighs 12kg."], ["112 kg", "0.12 kg"]),
        ("007", ["Agent 007"], ["7"]),
        (["Mumbai", "Bombay"], ["It is Bombay", "Mumbai or Bombay"], ["Delhi", "m"]),
        ('["Mumbai", "Bombay"]', ["Mumbai"], ["Delhi"]),
        (6, ["A bee has 6 legs.", "six"], ["16", "6.5", "6 + 2 is 8", "-6"]),
    ],
)
def test_a_short_answer_is_judged_as_a_reader_would(expected, right, wrong):
    assert_judged(right, wrong, expected, others=["something else"])


@pytest.mark.parametrize(
    ("reply", "picked"),
    [
        ("Billing.", "billing"),
        ("**Label:** `bug`", "bug"),
        ("order status", "order_status"),
        ("It is order\\_status", "order_status"),
        ("order", "order"),
        ("This is billing, not a bug.", "billing"),
        ("Not a bug. Billing.", "billing"),
        ("Of billing, bug, account or order, this is a bug.", "bug"),
        ("bug\n\nThe account page and the billing page crash.", "bug"),
        ("The account was charged twice, so the category is billing.", "billing"),
        ("This is a billing issue that affects an account.", "billing"),
        ("这是billing问题", "billing"),
        ("billing, bug, account, order", None),
        ("1. billing\n2. bug\n3. account", None),
        ("- billing: money\n- bug: crashes", None),
        ("The answer is billing or bug.", None),
        ("It is not a bug.", None),
        ("I'm sorry to hear about your account.", None),
        ("Thanks for writing. " * 10 + "We will look into any bug reports soon.", None),
        ("debugging", None),
    ],
)
def test_a_reply_picks_one_label_or_none(reply, picked):
    passes = [team for team in TEAMS if score(reply, team, others=TEAMS, column="label").passed]
    assert passes == ([picked] if picked else [])


@pytest.mark.parametrize(
    ("labels", "reply", "picked"),
    [
        (["yes", "no"], "Yes, there is no doubt.", "yes"),
        (["yes", "no"], "No, although some say yes.", "no"),
        (["spam", "not spam"], "This is not spam.", "not spam"),
        (["spam", "not_spam"], "It isn't spam.", "not_spam"),
        (["[yes]", "[/sales]"], "[/sales]", "[/sales]"),
        (["正面", "负面"], "这条评论不是正面，是负面的。", "负面"),
        (["C", "C++"], "It is C++.", "C++"),
        (["0", "1"], "Label: 1", "1"),
        ([True, False], "That is false.", "false"),
    ],
)
def test_labels_of_other_shapes(labels, reply, picked):
    assert score(reply, labels[0], others=labels, column="label").answer == picked


@pytest.mark.parametrize(
    ("reply", "passed"),
    [
        ("B", True),
        ("b.", True),
        ("B. pear", True),
        ("It is a pear.", True),
        ("The answer is (B)", True),
        ("A", False),
        ("A pear is a fruit.", True),
        ("A. nail\nB. pear\nC. lake", False),
        ("B or C", False),
        ("1", False),
    ],
)
def test_an_option_is_picked_by_its_letter_or_its_text(reply, passed):
    cases = CaseSet(CaseSpec(cases=[{"question": "A fruit?", "choices": ["nail", "pear", "lake"], "answer": 1}]))
    assert cases.check.score(next(cases.under()), ModelOutput(reply)).passed is passed


@pytest.mark.parametrize(
    ("expected", "right", "wrong"),
    [
        ("3 + 4 is 7\n#### 1,200", ["First 5, then $1200.00.", "1 200 €", "1'200", "1.2e3"], ["1.200", "None"]),
        (1200, [r"$\boxed{1{,}200}$ in 3 days", r"1\,200", r"1.2 \times 10^{3}", "1.2 thousand"], ["200", "5 or 1200"]),
        (-0.5, ["-.5", "So: −0.50", "-$0.5", "得-0.5", r"-\frac{1}{2}", "–1/2", "minus 0.5"], ["0.5", "1-0.5"]),
        ("2.5", [r"2\dfrac{1}{2}", "2½", "2 1/2", "2,5 km", "２．５", "2.5 cm²", "2.5 m^3 of CO2"], ["25", "21/2"]),
        ("25%", ["25 %", "0.25", "25", "1/4"], ["0.25%", "2.5"]),
        ("1/3", ["0.33", "0.3333", "2/6"], ["0.3", "3", "0.34"]),
        ("(7.50)", ["-7.5"], ["7.5"]),
        ("7.50-", ["-7.5"], ["7.5"]),
        ("4.2E+02", ["420"], ["4.2"]),
        ("1.234.567,5", ["1,234,567.5", "12,34,567.5"], ["1.234"]),
        ("30000", ["3万", "thirty thousand"], ["3"]),
        (0.1 + 0.2, ["0.3"], ["0.31"]),
        (10**18 + 1, [str(10**18 + 1)], [str(10**18)]),
        (
            "42",
            ["The answer is 42. Ask me 1 more!", "42\n\nSince 6 × 7…", "It is 42, not 41.", "**42** in 9"],
            ["41-42"],
        ),
        ("42", ["The answer is 6 * 7 = 42.", "1. Multiply.\n2. It is 42 (6 times 7)."], ["42 + 1 = 43", "not 42"]),
        ("1", ["one"], ["No one knows."]),
    ],
)
def test_a_number_is_read_however_it_is_written(expected, right, wrong):
    assert_judged(right, wrong, expected, check="number")


def test_a_number_that_only_repeats_the_question_is_not_the_answer():
    options = {"check": "number", "prompt": "How many minutes are in two hours?"}
    assert_judged(["There are 120 minutes in 2 hours."], ["There are 100 minutes in 2 hours."], 120, **options)


def test_a_column_of_numbers_is_read_in_one_locale():
    assert score("It is 1250", "1.250", others=["12,5"]).passed
    assert score("It is 1.25", "1.250", others=["12.5"]).passed
    with pytest.raises(InputError, match="two ways"):
        score("", "1.250", others=["12,5", "12.5"])


@given(
    number=st.decimals(-(10**9), 10**9, places=2),
    marks=st.sampled_from([",.", ".,", "\u202f,", "'."]),
    around=st.sampled_from(["{}.", "3 + 4 = {}", "结果是{}元", "It costs **{}** euros", r"\boxed{{{}}}"]),
)
def test_any_amount_is_found_in_any_locale(number, marks, around):
    reply = around.format(f"{number:,f}".translate(str.maketrans(",.", marks)))
    assert_judged([reply], [], str(number), check="number")
    assert_judged([], [reply], str(number + Decimal("0.01")), check="number")


@pytest.mark.parametrize(
    ("check", "expected", "right", "wrong"),
    [
        ("exact", " Straße ", ["STRASSE\n"], ["Straße.", ""]),
        ("exact", 7, [" 7"], ["7.0"]),
        ("exact", ["Oslo", "Bergen"], ["bergen"], ["Oslo, Bergen"]),
        ("contains", "Bug ", ["It is a BUG.", "a bug-like thing"], ["b u g", "debug", "bug_report"]),
        ("contains", "5", ["5 or 6", "It is 5.0"], ["25", "5.5", "-5", "5,000"]),
        ("regex", r"^\d{3}\b", ["404 it is"], ["It is 404"]),
        ("regex", ["^Oslo", "Bergen$"], ["In Bergen"], ["so long"]),
        (r"regex:Team: (\w+)", "bug", ["Not billing. Team: Bug."], ["bug", "Team: billing, bug"]),
        ("json:a.b[1]", "Yes", ['{"a": {"b": [0, "yes"]}}', 'See [1]: {"a": {"b": [0, "Yes"]}}'], ["Yes", '{"a": 1}']),
        ("json:tag", "a", ['Like {"tag": "…"}:\n```json\n{"tag": "a"}\n```'], ['{"x": {"tag": "a"}, "y": ']),
        ("json:$.n", "3", ['{"n": 3.0}', '{"n": "3"}'], ['{"n": true}', '{"n": 3']),
        ("json:n", "007", ['{"n": "007"}'], ['{"n": 7}']),
        ("json:ok", "FALSE", ['{"ok": false}'], ['{"ok": 0}', "{}"]),
        ("json:tag", '{"tag": "a", "why": "x"}', ['{"tag": "A"}'], ['{"tag": "x"}']),
        ("json:city", None, ['{"city": null}', "{}"], ['{"city": "Oslo"}', "null-ish"]),
        ("json:city", {"city": None}, ['{"city": null}'], ['{"city": "Oslo"}']),
        ("json", {"a": [1], "b": None}, ['{"b": null, "a": [1]}', '{"a": [1]}'], ['{"a": [1], "b": 2}', "[1]"]),
        ("json", {"a": None}, ["{}"], ["nothing", '{"c": 1}', "[]"]),
        ("json", [1, 2], ["[1, 2]"], ["[2, 1]", "1"]),
        (lambda reply, expected: len(reply) == expected, 2, ["ab"], ["abc"]),
    ],
)
def test_the_named_checks(check, expected, right, wrong):
    assert_judged(right, wrong, expected, check=check)


def test_a_reply_that_lists_every_label_contains_none_of_them():
    assert_judged(["bug or billing"], [", ".join(TEAMS)], "bug", check="contains", others=TEAMS, column="label")


def test_a_constant_reply_does_not_contain_both_of_two_labels():
    assert_judged(["It is spam."], ["not spam"], "spam", check="contains", others=["not spam"], column="label")
    assert_judged(["up, not down"], ["up or down"], "up", check="contains", others=["down"], column="label")


def test_copying_the_passage_is_no_answer():
    passage = "The mill was built by Ada. " + "It ground the corn of the whole valley for many years. " * 4
    assert_judged(["The mill was built by Ada."], [passage], "Ada", prompt=f"{passage}\n\nWho built it?")


def test_the_constant_answer_to_an_assertion_is_its_text():
    assert CaseSet(CaseSpec(cases=[{"prompt": "?", "__expected": "icontains: ciao"}])).commonest.answer == "ciao"


def test_the_label_check_knows_labels_that_come_only_once():
    assert_judged(["card"], ["card declined"], "card", check="label", others=["card declined"])


def calls(*arguments, name="ring"):
    return ModelOutput("", [{"name": name, "arguments": each} for each in arguments])


@pytest.mark.parametrize(
    ("expected", "right", "wrong"),
    [
        ("none", [ModelOutput("Hello")], [calls({}), ModelOutput("Let me", cut=True)]),
        ("ring", [calls({"who": "Ada"})], [calls(), calls({}, name="Ring"), calls({}, {})]),
        ({"name": "ring", "arguments": {"n": 2}}, [calls({"n": 2.0})], [calls({"n": "2"}), calls({"n": 2, "x": 1})]),
        (
            {"name": "ring", "arguments": {"on": False}},
            [calls({"on": False})],
            [calls({"on": 0}), calls({"on": "false"})],
        ),
        ('{"name": "ring", "arguments": {"who": "Ada"}}', [calls({"who": "Ada"})], [calls({"who": "ada"})]),
        (["ring", {"name": "ring", "arguments": {"n": 1}}], [calls({"n": 1}, {"n": 2})], [calls({"n": 2}, {"n": 2})]),
    ],
)
def test_tool_calls_keep_their_types_and_case(expected, right, wrong):
    assert_judged(right, wrong, expected, tools=TOOLS)


@pytest.mark.parametrize(
    ("assertion", "right", "wrong"),
    [
        ("icontains:ciao", "CIAO bella", "Hello"),
        ("contains: Ciao", "Ciaone", "ciao"),
        ("not-contains-any: a, b", "c", "b"),
        ("Good day", "Good day", "Good day!"),
        ("Note: this", "Note: this", "this"),
        ("is-json", "[1]", "[1"),
        (r"regex: ^\d+$", "12", "12a"),
    ],
)
def test_promptfoos_assertions(assertion, right, wrong):
    assert_judged([right], [wrong], assertion, column="__expected")


@pytest.mark.parametrize("assertion", ["llm-rubric: kind", "similar(0.8): hi", "javascript: true", "is-sql", "fn:1"])
def test_an_assertion_that_we_lack_is_refused_until_it_is_marked_as_text(assertion):
    with pytest.raises(InputError, match="equals: before plain text"):
        score("", assertion, column="__expected")
    assert score(assertion, f"equals:{assertion}", column="__expected").passed


PIECES = [*'{}[]":,.-1 a/^%\n\\$*(0', "NaN", "1e999", "٣", r"\frac", r"\boxed{", "½", "answer is ", "```", "not "]


@given(
    reply=st.lists(st.sampled_from(PIECES)).map("".join),
    check=st.sampled_from(["exact", "contains", "regex", "number", "json:a", "json:0", "json", "label", "answer"]),
)
def test_any_reply_can_be_scored(reply, check):
    assert score(reply, "1", check).passed in (True, False)


@given(
    expected=st.lists(st.sampled_from(PIECES), min_size=1)
    .map("".join)
    .filter(lambda text: text.strip()[:1] not in "[{")
)
def test_a_reply_that_is_the_expected_text_passes(expected):
    assert score(expected, expected, others=["other"]).passed


def test_a_pattern_that_never_ends_is_stopped(monkeypatch):
    monkeypatch.setattr("tokenpace.engine.measures.checks.text.PATTERN_LIMIT_S", 0.01)
    with pytest.raises(InputError, match="Simplify"):
        score("a" * 200 + "!", r"^(a|aa)+\1$", "regex")


def test_no_built_in_task_is_passed_by_repeating_it():
    cases = CaseSet(CaseSpec())
    assert cases.checked == 40
    assert [case.id for case in cases.under() if cases.check.score(case, ModelOutput(case.item.context)).passed] == []


def test_the_best_constant_answer_can_be_any_of_a_list():
    cases = CaseSet(CaseSpec(cases=[{"text": "?", "expected": each} for each in (["a", "x"], ["b", "X"], "c")]))
    assert (cases.commonest.answer, cases.has_commonest) == ("x", [True, True, False])


def test_labels_that_differ_by_a_full_stop_are_one():
    assert score("bug", "Bug.", others=["bug", "billing"], column="label").passed


def summary(rows, replies, **fields):
    cases = CaseSet(CaseSpec(cases=rows, **fields))
    tally = ScoreTally(cases)
    for case, reply in zip(cases.under(), replies, strict=True):
        tally.add(case, cases.check.score(case, reply if isinstance(reply, ModelOutput) else ModelOutput(reply)))
    return tally


def test_fields_have_a_precision_and_a_recall():
    expected = [{"city": "Oslo", "when": {"day": 1}}, {"city": "Lima", "when": None}, {"city": None}, {"city": "Rome"}]
    replies = [{"city": "oslo", "when": {"day": 1}}, {"city": "Quito", "when": None}, {"city": "Oslo", "x": 1}]
    found = summary([{"text": "?", "expected": each} for each in expected], [*map(json.dumps, replies), "Rome"])
    assert (found.passed, found.total) == (1, 4)
    assert {name: (field.precision, field.recall) for name, field in found.fields.items()} == {
        "city": (1 / 3, 1 / 3),
        "when.day": (1, 1),
        "(other fields)": (0, None),
    }
    assert found.field_f1 == 4 / 9


LABELLED = [{"text": str(n), "label": ("bug", "billing")[n > 0]} for n in range(4)]


@pytest.mark.parametrize(
    ("reply", "check", "code", "advice"),
    [
        ("Sorry to hear that!", None, "replies_no_answer", "lists the labels"),
        ("bug or billing", None, "replies_several", "'choice'"),
        (ModelOutput("Let me think", cut=True), None, "replies_cut", "more tokens"),
        ("It is billing.", "exact", "replies_format", "too strict"),
        ("Sorry to hear that!", "exact", "replies_no_answer", "without giving"),
        ("", None, "replies_empty", "stop texts"),
        ("bug", None, "replies_wrong", "3 of them say 'bug'"),
    ],
)
def test_the_diagnosis_says_why_most_replies_fail(reply, check, code, advice):
    diagnosis = summary(LABELLED, [reply] * 4, check=check).diagnosis
    assert diagnosis.code == code
    assert advice in diagnosis


def test_a_row_that_mostly_passes_has_a_confusion_table_and_no_diagnosis():
    found = summary(LABELLED, ["It is a bug.", "Billing", "billing", "Hm"])
    assert found.diagnosis is None
    assert found.confusion == {
        "billing": {"billing": 2, "bug": 0, "(other)": 1},
        "bug": {"billing": 0, "bug": 1, "(other)": 0},
    }
