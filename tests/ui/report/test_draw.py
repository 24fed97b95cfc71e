import itertools
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from tokenpace.engine.analysis.verdict import Verdict
from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.notices import Notice
from tokenpace.ui.cli.output import print_notices, print_report
from tokenpace.ui.report.draw import markdown_text, to_html, to_markdown
from tokenpace.ui.report.model import (
    AnsweredCase,
    AnswerGrid,
    Axis,
    Bar,
    BarChart,
    CaseReply,
    Chart,
    Guide,
    Named,
    Point,
    Report,
    Series,
    Table,
    Verbatim,
)
from tokenpace.ui.report.plot import Plot


def filled_with(text):
    """A report in which every string is the same."""
    name = Named(text, text)
    series = [Series(text, text, [Point(1, 1, (0, 2), text)]), Series(text, None, [Point(0, 0), Point(2, 1)])]
    return Report(
        text,
        Verdict("use", text, (text,), (text,)),
        notices=[Notice(text + severity, severity=severity) for severity in ("info", "warning", "serious")],
        tables=[Table(text, [text, text], [[name, text]], [text], detail) for detail in (False, False, True)],
        charts=[
            Chart(text, Axis(text), Axis(text), series, [Guide(text, x=1), Guide(text, y=1)], text),
            BarChart(text, [Bar(name, 1, text, (0, 2))], text),
        ],
        listings=[Verbatim(text, f"{text}\n{text}")],
        answers=AnswerGrid(
            [name], [AnsweredCase(text, text, text, [CaseReply(False, text, [Verbatim(text, text)])])], 2
        ),
    )


def test_no_text_becomes_markup_in_html_or_markdown():
    report = filled_with('"><img src=x> | [a](http://b)')
    html, markdown = to_html(report, Palette()), MarkdownIt().enable("table").render(to_markdown(report))
    assert not re.search("<img|<script|<a ", html + markdown)
    assert markdown.count("<td>&quot;&gt;&lt;img src=x&gt; | [a](http://b)</td>") == 6


def test_no_text_is_obeyed_by_a_terminal(capsys):
    report = filled_with("[/billing] :smile: \x1b[2J")
    print_report(report)
    print_notices(report.notices)
    out, err = capsys.readouterr()
    assert "\x1b" not in out + err
    assert " \n" not in out, "no line is padded"
    assert out.count("[/billing] :smile: \\x1b[2J") == 3 + 3 * 6, "the verdict's three lines, and six texts in a table"


def test_a_serious_notice_stands_out_of_a_crowd(capsys):
    notices = [*(f"Small {number}." for number in range(30)), Notice("It was cut.", severity="serious"), "Small too."]
    html = to_html(replace(filled_with("x"), notices=notices), Palette())
    assert html.index("It was cut.") < html.index("<table>") < html.index("Small 0.")
    print_notices(notices, said=notices[10:])
    assert capsys.readouterr().err.splitlines()[9:] == ["Warning: Small 9.", "Important: It was cut."]


@given(st.text(st.sampled_from("\\`*_[]()<>|&~#$:/w.-+1 a\n"), min_size=1).filter(str.strip))
def test_markdown_text_stays_text(text):
    (paragraph,) = (token for token in MarkdownIt().parse(markdown_text(text)) if token.type == "inline")
    assert [(child.type, child.content) for child in paragraph.children] == [("text", " ".join(text.split()))]


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from([0, 0.01, 0.5, 0.51, 1]), st.floats(0, 1)), min_size=2, max_size=6))
def test_points_that_crowd_together_keep_labels_that_do_not_overlap(places):
    series = [Series("", None, [Point(*place)]) for place in places]
    labels = Plot(Chart("", Axis(""), Axis("", share=True), series)).labels
    assert len(labels) == len(places)
    for width, (a, b) in itertools.product((250, 490), itertools.combinations(labels, 2)):
        across, down = (a.x - b.x) * width / 100 + a.dx - b.dx, (b.y - a.y) * 2.2 + a.dy - b.dy
        assert abs(across) >= 7 or abs(down) >= 12


@pytest.mark.parametrize(("largest", "last_tick"), [(0, "1"), (0.0031, "0.004"), (7, "8"), (2048, "3,000")])
def test_an_axis_ends_on_a_round_number(largest, last_tick):
    plot = Plot(Chart("", Axis(""), Axis(""), [Series("", None, [Point(largest, 1)])]))
    assert plot.x.ticks[-1] == (100, last_tick)
