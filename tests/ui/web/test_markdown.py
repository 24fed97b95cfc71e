import re
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.history.conversations import ChatMessage
from tokenpace.ui.web.widgets.markdown import GrowingMarkdown, render_markdown, split_thinking
from tokenpace.ui.web.widgets.settings import read_stop_texts, write_stop_texts
from tokenpace.ui.web.widgets.transcript import render_message

PIECES = [
    "\n",
    "\n\n",
    "\r\n",
    "```",
    "    ",
    "- ",
    "1. ",
    "# ",
    "> ",
    "|",
    "|-|",
    "---",
    "*",
    "`",
    "a",
    " ",
    "[",
    "](",
    ")",
    "![",
    "javascript:x",
    "http://x.invalid",
    "<script>",
    "<img src=x>",
    "<",
    ">",
    '"',
    "$",
    "&lt;",
    "$$",
    "\\text{",
    "}",
]
documents = st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=40)
SAFE_TAGS = (
    "p br em strong s code pre div button span a ul ol li blockquote hr table thead tbody tr th td h1 h2 h3 h4 h5 h6 "
    "math mrow mi mo mn mtext mspace mfrac msup msub"
)


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(str(html))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
@given(documents.map("".join))
def test_nothing_can_run_or_be_fetched(text):
    parsed = Parsed(render_markdown(text))
    assert parsed.tags <= set(SAFE_TAGS.split())
    for name, value in parsed.attributes:
        assert name in (
            "class",
            "href",
            "target",
            "rel",
            "title",
            "start",
            "style",
            "type",
            "data-action",
            "aria-label",
            "display",
            "stretchy",
        )
        assert not (name == "href" and value.startswith("javascript:"))


@pytest.mark.parametrize(
    "text",
    [
        "List<int>",
        "<script>alert(1)</script>",
        "$5 and $6",
        "![cat](http://x.invalid/a.png)",
        "<!-- hidden -->",
        "[note]: http://x.invalid",
        "&lt;b&gt;",
        "a != b , isn 't",
        "std::vector<std::string>",
        "Map<a@b.c>",
        "2*3*4 and a**2 + b**2",
        "__init__ and _private_ and __name__ == '__main__'",
        "handlers[i](x) and table[row][col](a, b)",
        "char *a, *b",
        "char *a,*b; char* c, d*",
        "int *p = (int*)x",
        "f(*args, **kwargs) and g(**a,**b)",
        "rm *.py test_* and SELECT *, COUNT(*)",
        ">>> 1 + 1",
        "if x:\n    return 1",
        r"C:\Users\.config and C:\_dir\#x and .\_build\*.o and \\host\_share",
        "$5-$6, 5$ or 6$, $HOME/$USER, ${a}${b}, $(pwd)/$(date) and US$5, AU$7",
        "# a comment\nx = 1",
        "# add them up\n\ndef f(a, b):\n  # the sum\n  c = a * b * 2\n\n  return c\n\n# Call it\nprint(f(1, 2))",
        "import os\n\n\nclass A:\n    def f(self):\n        pass\n\n    def g(self):\n        pass",
        "int main() {\n\n  return *p;\n}",
        r"$\def\a{\a\a}\a$ and $\frac{1$",
    ],
)
def test_text_stays_text(text):
    assert Parsed(render_markdown(text)).text.strip() == text


operands = st.sampled_from(["a", "_b", "__c__", "d_", "*p", "**q", "t[i]", "t[i](x)", "f(*g)", "(T*)v", "n*m", "<T>"])


@pytest.mark.slow
@given(operands, st.lists(st.tuples(st.sampled_from([", ", " = ", "; ", " * ", " -> "]), operands).map("".join)))
def test_any_line_of_code_stays_whole(first, rest):
    code = first + "".join(rest)
    assert Parsed(render_markdown(code)).text.strip() == code


@pytest.mark.parametrize(
    "text",
    [
        "**Note:** a",
        "*so* it is",
        "an **f(x)** call",
        "***both***",
        "(*aside*)",
        "很**好**的",
        "**注意：**请看",
        "用**“引号”**的",
        "**注意：**a",
    ],
)
def test_emphasis_in_prose_is_rendered(text):
    assert Parsed(render_markdown(text)).text.strip() == text.replace("*", "")


@pytest.mark.parametrize(
    ("text", "tags"),
    [
        ("# Title\n\ndef f():\n    pass\n\n# Why\nIt works.", "h1 div h1 p"),
        ("Here it is:\nfor a in b:\n    print(a)\nThat is all.", "p div p"),
        ("for example:\n  - tea\n  - milk", "p ul"),
        ("x = 5\ny = 3", "p"),
    ],
)
def test_unfenced_code_is_told_from_the_prose_around_it(text, tags):
    assert " ".join(re.findall(r"(?m)^<(p|div|h1|ul)\b", render_markdown(text))) == tags


@pytest.mark.parametrize(
    ("row", "cells"),
    [
        ("| a || b | or |", ["a || b", "or"]),
        ("| `a | b` | pipe |", ["a | b", "pipe"]),
        ("| a | b | c |", ["a", "b | c"]),
        ("| a ||", ["a", ""]),
    ],
)
def test_a_table_row_keeps_all_its_cells(row, cells):
    found = re.findall("<td>(.*?)</td>", render_markdown(f"| x | y |\n|-|-|\n{row}"))
    assert [Parsed(cell).text for cell in found] == cells


@pytest.mark.parametrize(
    ("text", "display", "shown"),
    [
        (r"So $\frac{a_1}{2}$.", "inline", "So a12."),
        (r"So \( x < \pi \)", "inline", "So x<π"),
        (r"So $$x^2$$", "block", "So x2"),
        ("So\n\\[\na\n- b\n=\nc\n\\]", "block", "So\na−b=c"),
        (r"$\text{<script>}\href{javascript:x}{a}\style{color:red}{b}$", "inline", "<script>ab"),
    ],
)
def test_formulas_are_typeset_and_carry_no_markup(text, display, shown):
    parsed = Parsed(render_markdown(text))
    assert parsed.text.strip() == shown
    assert parsed.attributes == [("display", display)]


def test_markdown_is_rendered():
    parsed = Parsed(
        render_markdown("# T\n**b** *i* [l](http://x.invalid) \\*\n- x\n\n|a|\n|-|\n|1|\n```python\ndef f(): ...\n```")
    )
    assert parsed.tags >= {"h1", "strong", "em", "a", "li", "td", "pre", "span"}
    assert "\\" not in parsed.text


@pytest.mark.slow
@given(documents)
def test_growing_text_renders_like_whole_text(pieces):
    growing, text = GrowingMarkdown(), ""
    for piece in pieces:
        text += piece
        piecemeal, whole = Parsed(growing.render(text)), Parsed(render_markdown(text))
        assert (piecemeal.text, piecemeal.tags - {"span"}) == (whole.text, whole.tags - {"span"})


def test_thinking_is_told_from_the_answer():
    assert split_thinking("\n<think>a</think>b") == ("a", "b")
    assert split_thinking("<think>a") == ("a", "")
    assert split_thinking("a</think>b", prompt="assistant: <think>\n") == ("a", "b")
    assert split_thinking("the <think> tag") == (None, "the <think> tag")


@pytest.mark.slow
@given(st.lists(st.text("a\\nt\n\t ", min_size=1)))
def test_stop_texts_survive_their_text_box(stops):
    assert read_stop_texts(write_stop_texts(tuple(stops))) == stops


@pytest.mark.slow
def test_one_long_list_is_not_parsed_at_every_frame(monkeypatch):
    growing, text, parses = GrowingMarkdown(), "", []
    render = growing._render
    monkeypatch.setattr(growing, "_render", lambda text: parses.append(len(text)) or render(text))
    for number in range(1000):
        text += f"- item {number}\n"
        assert f"item {number}" in growing.render(text)
    assert sum(length > len(text) / 2 for length in parses) < 20


@pytest.mark.parametrize(
    "text", ["a **b** c", "[a](http://x.invalid 'title')", "```python\nif a: b\n```", "# a\n- b", "1. a\n2. $b^2$"]
)
def test_the_parting_mark_fits_anywhere_in_markdown(text):
    for offset in range(len(text) + 1):
        html = render_message(ChatMessage(role="assistant", content=text), None, False, Palette(), parts_at=offset)
        before, _, _ = html.partition("<mark")
        unmarked = render_message(ChatMessage(role="assistant", content=text), None, False, Palette())
        assert re.sub("<mark.*?</mark>", "", str(html)) == unmarked, f"a mark at {offset} changed the Markdown"
        assert (html.count("<mark"), before.rfind("<") < before.rfind(">"), "\ue000" in html) == (1, True, False)


def test_thoughts_that_an_older_chat_has_in_its_text_are_folded():
    html = render_message(ChatMessage(role="assistant", content="<think>Hm</think>Four"), None, False, Palette())
    assert "<summary>Thinking</summary><p>Hm</p>\n</details><p>Four</p>" in html
