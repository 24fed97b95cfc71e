"""Renders a model's Markdown as HTML. Tags, images and code stay as written, and nothing runs or is fetched."""

import contextlib
import html
import logging
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import Any
from xml.etree.ElementTree import Element

import htpy as h
import pygments
from markdown_it import MarkdownIt
from markdown_it.rules_block import blockquote
from markdown_it.rules_inline import emphasis
from markdown_it.token import Token
from markupsafe import Markup
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from tokenpace.ui.web.widgets.markup import join

log = logging.getLogger(__name__)

MAX_HIGHLIGHTED_CHARACTERS = 20_000
LONG_BLOCK_CHARACTERS = 2000
_INTERRUPTS: Any = {"alt": ["paragraph", "blockquote", "list"]}
_LITERAL = re.compile(
    r"""
      !\[                                      # an image
    | <(?!https?://)                           # vector<std::string>, which would become a link
    | (?<=[A-Za-z0-9])\*{1,2}(?=[A-Za-z0-9])   # 2*3*4 and a**2
    | \\(?![*_`|#$\n])                         # a backslash that escapes nothing
    | _+                                       # __init__; models write their emphasis with stars
    | \[(?![^\]]{0,500}\]\((?:https?://|mailto:))  # handlers[i](x)
    """,
    re.VERBOSE,
)
_WINDOWS_PATH = re.compile(r"(?:\b[A-Za-z]:|^\W*\.|%\w+%|\\)\\|\\[^\W_]")
# Between two single stars, this is code: *p = *q, *.py and test_*, SELECT *, COUNT(*).
_CODE_LIKE = re.compile(r"^[.,)>]|[=;{}\[\]*/_<>]|\w\(|\([^)]*$|,$")
_IDENTIFIER = re.compile(r"[A-Za-z0-9_]")

_IMPORT = r"import [\w.]+(?: as \w+|(?:, [\w.]+)*);?|from [\w.]+ import \S.*"
_OPENS_BLOCK = r"(?:async |def |class |if |elif |for |while |with |try|except|else|finally).*:(?:\s+#.*)?|\S.*\{"
_STATEMENT = r"""[^\W\d][\w.\[\]"']*(?:, \w+)*(?:: \S+)? ?[-+*/|]?= ?\S.*|[a-z_][\w.]*\(.*[(),;]|@[\w.]+(?:\(.*)?"""
_CODE_LINE = re.compile(rf"{_IMPORT}|{_OPENS_BLOCK}|{_STATEMENT}|(?:def |return\b|assert |[)\]}}]).*")
_COMMENT = re.compile(r"#[ !].*")
_LINES_TO_PROVE_CODE = 12

_DISPLAY_FORMULA = r"\$\$(?P<dollars>[^$]{1,4000})\$\$|\\\[(?P<brackets>.{1,4000}?)\\\]"
# An inline `$` needs no space inside and no word outside, so that `$5 and $6` and `$HOME/$USER` stay text.
_INLINE_FORMULA = r"(?<![\w$])\$(?![\s${(])((?:\\.|[^$\\\n`]){1,500}?)(?<![\s/:,;-])\$(?![\w${(])|\\\((.{1,2000}?)\\\)"
_FORMULA = re.compile(f"{_DISPLAY_FORMULA}|{_INLINE_FORMULA}", re.DOTALL | re.ASCII)
_FORMULA_BLOCK = re.compile(rf"(?:{_DISPLAY_FORMULA})[ \t]*(?=\n|\Z)", re.DOTALL)
_BETWEEN_PRICES = re.compile(r"\s*|\d[\w.,]*\s[\w\s.,]*")
_MACRO = re.compile(r"\\(?:def|let|(?:re)?new[a-z]+|Declare)")  # a macro could expand for ever
_MATHML_ATTRIBUTES = {"display", "displaystyle", "scriptlevel", "mathvariant", "linethickness", "columnalign"}
_MATHML_ATTRIBUTES |= {"accent", "fence", "form", "largeop", "movablelimits", "stretchy"}
_MATHML_ATTRIBUTES |= {"lspace", "rspace", "notation"}
_THINK_OPEN, _THINK_CLOSE = "<think>", "</think>"


def render_markdown(text: str) -> Markup:
    return Markup(_PARSER.render(text))


class GrowingMarkdown:
    """Renders a streamed text incrementally. Blocks that later text cannot change are rendered only once."""

    def __init__(self) -> None:
        self._settled_html = ""
        self._settled_length = 0
        self._html = Markup()
        self._rendered_length = 0

    def render(self, text: str) -> Markup:
        """A long unfinished list or table is parsed again only after it grows by 5%. Newer text is plain till then."""
        open_length, new = self._rendered_length - self._settled_length, text[self._rendered_length :]
        if open_length > LONG_BLOCK_CHARACTERS and len(new) < open_length // 20:
            return join(self._html, h.span(".tp-plain")[new])
        self._html, self._rendered_length = Markup(self._render(text)), len(text)
        return self._html

    def _render(self, text: str) -> str:
        tail = text[self._settled_length :]
        tokens, lines = _PARSER.parse(tail), re.findall(r"[^\r\n]*(?:\r\n?|\n)", tail)
        starts = [(i, t.map[0]) for i, t in enumerate(tokens) if t.level == 0 and t.nesting >= 0 and t.map]
        # The last block is unfinished, and can merge with the one before. A formula can span blocks up to a blank line.
        if settled := [(first_open, line) for first_open, line in starts[1:-1] if not lines[line - 1].strip()]:
            first_open, line = settled[-1]
            self._settled_html += _PARSER.renderer.render(tokens[:first_open], _PARSER.options, {})
            self._settled_length += sum(map(len, lines[:line]))
            tokens = tokens[first_open:]
        return self._settled_html + _PARSER.renderer.render(tokens, _PARSER.options, {"growing": True})


def split_thinking(text: str, prompt: str = "") -> tuple[str | None, str]:
    """Returns a reply's reasoning, if it has any, and its answer. Some templates open the tag in the prompt."""
    if text.lstrip().startswith(_THINK_OPEN):
        text = text.lstrip().removeprefix(_THINK_OPEN)
    elif not prompt.rstrip().endswith(_THINK_OPEN):
        return None, text
    thinking, _, answer = text.partition(_THINK_CLOSE)
    return thinking, answer


def _render_code(renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    code, language = tokens[index].content, tokens[index].info.split()[:1]
    if language and not env.get("growing") and len(code) <= MAX_HIGHLIGHTED_CHARACTERS:
        with contextlib.suppress(ClassNotFound):  # any word can follow the fence
            lexer = get_lexer_by_name(language[0], stripnl=False, ensurenl=False)
            code = Markup(pygments.highlight(code, lexer, HtmlFormatter(nowrap=True)))
    copy = h.button(".tp-action", type="button", data_action="copy-code", aria_label="Copy code")
    return f"{h.div('.tp-code')[copy, h.pre[h.code[code]]]}\n"


def _render_link(renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    tokens[index].attrs.update(target="_blank", rel="noopener noreferrer nofollow")
    return renderer.renderToken(tokens, index, options, env)


def _render_formula(renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    return tokens[index].content


@lru_cache(maxsize=256)  # a growing reply is parsed again and again
def _typeset(latex: str, display: bool) -> str | None:
    """Returns a formula as MathML, which browsers draw themselves, or None if it is not LaTeX that we can read."""
    from latex2mathml.converter import convert_to_element

    if _MACRO.search(latex) or _BETWEEN_PRICES.fullmatch(latex) or len(re.findall(r"(?<!\\)[{}]", latex)) % 2:
        return None
    try:
        return "".join(_safe_mathml(convert_to_element(latex, display="block" if display else "inline")).iter_chunks())
    except Exception:  # the library's errors have no common base
        log.debug("A formula stays text", exc_info=True)
        return None


def _safe_mathml(element: Element) -> h.Element:
    """Copies MathML without unsafe attributes. latex2mathml leaves `\\text{<script>}` unescaped, and has links."""
    attributes = {name: value for name, value in element.attrib.items() if name in _MATHML_ATTRIBUTES}
    if element.tag == "mspace" and re.fullmatch(r"\d(\.\d+)?em", width := element.get("width", "")):
        attributes["width"] = width
    return h.Element(element.tag)(attributes)[html.unescape(element.text or ""), [*map(_safe_mathml, element)]]


def _inline_formula(state: Any, silent: bool) -> bool:
    match = _FORMULA.match(state.src, state.pos, state.posMax)
    if not match or not (mathml := _typeset(match[match.lastindex or 0], bool(match.lastgroup))):
        return False
    if not silent:
        state.push("formula", "math", 0).content = mathml
    state.pos = match.end()
    return True


def _formula_block(state: Any, start: int, end: int, silent: bool) -> bool:
    """Reads a formula on lines of its own, which Markdown would take for a list or a heading."""
    match = _FORMULA_BLOCK.match(state.src, state.bMarks[start] + state.tShift[start], state.eMarks[end - 1])
    if not match or re.search(r"\n\s*[\n>`]", match[0]) or not (mathml := _typeset(match[match.lastindex or 0], True)):
        return False
    if not silent:
        state.line = start + match[0].count("\n") + 1
        token = state.push("formula", "math", 0)
        token.content, token.map = mathml, [start, state.line]
    return True


def _unfenced_code(state: Any, start: int, end: int, silent: bool) -> bool:
    """Reads code that has no fence. An import, an indented block or a comment above a statement shows it to be code."""
    last, proven, before = start, False, ""
    for number in range(start, end):
        line = state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].rstrip()
        indented = bool(line) and state.sCount[number] > state.sCount[start]
        if line and (state.sCount[number] < state.blkIndent or line.startswith("```")):
            break
        if indented or _CODE_LINE.fullmatch(line):
            opened = indented and re.fullmatch(_OPENS_BLOCK, before) and not re.match(r"[-*+] |\d+\. ", line)
            explained = not indented and _COMMENT.fullmatch(before)
            proven, last = proven or bool(opened or explained or re.fullmatch(_IMPORT, line)), number + 1
        elif not (_COMMENT.fullmatch(line) if line else last > start or re.match(r"# [a-z]|#!", before)):
            break  # prose, or a title that stands apart from the code below it
        if not proven and number - start > _LINES_TO_PROVE_CODE:
            break
        before = line or (before if last == start or re.fullmatch(_OPENS_BLOCK, before) else "")
    if proven and not silent:
        token, state.line = state.push("code_block", "code", 0), last
        token.content, token.map = state.getLines(start, last, state.blkIndent, True), [start, last]
    return proven


def _quote(state: Any, start: int, end: int, silent: bool) -> bool:
    """Reads a blockquote, but leaves Python's `>>>` prompt as text."""
    is_prompt = state.src.startswith(">>>", state.bMarks[start] + state.tShift[start])
    return not is_prompt and blockquote(state, start, end, silent)


def _literal(state: Any, silent: bool) -> bool:
    """Keeps as text the characters of code and paths that Markdown would take for its own markup."""
    source, at = state.src, state.pos
    text = match[0] if (match := _LITERAL.match(source, at, state.posMax)) else ""
    if not text and source[at] == "\\":
        word = re.split(r"\s", source[max(0, at - 260) : at])[-1] + re.split(r"\s", source[at : at + 260])[0]
        text = "\\" if _WINDOWS_PATH.search(word) else ""
    if not silent:
        state.pending += text
    state.pos += len(text)
    return bool(text)


def _line_break(state: Any, silent: bool) -> bool:
    """Breaks a line and keeps the next one's indentation, which Markdown's own rule drops."""
    if state.src[state.pos] != "\n":
        return False
    if not silent:
        state.push("softbreak", "br", 0)
    state.pos += 1
    return True


def _stars(state: Any, silent: bool) -> bool:
    """Reads emphasis. Markdown wants a space after `**Note:**`, which Chinese and Japanese text never has."""
    start, known = state.pos, len(state.delimiters)
    if not emphasis.tokenize(state, silent):
        return False
    before, after = state.src[start - 1 : start] or " ", state.src[state.pos : state.pos + 1] or " "
    if any(unicodedata.east_asian_width(neighbour) in "WF" for neighbour in before + after):
        for star in state.delimiters[known:]:
            star.open, star.close = not after.isspace(), not before.isspace()
    return True


def _restore_stars(state: Any) -> None:
    """Undoes emphasis that is really code, as in `*p = *q`, by putting its asterisks back."""
    for block in state.tokens:
        tokens, opened = [token for token in block.children or () if token.content or token.type != "text"], []
        for place, token in enumerate(tokens):
            if token.tag in ("em", "strong") and token.nesting > 0:
                opened.append(place)
            elif token.tag in ("em", "strong") and _is_code(tokens, first := opened.pop(), place):
                for star in (tokens[first], token):
                    star.type, star.tag, star.nesting, star.content = "text", "", 0, star.markup


def _is_code(tokens: Sequence[Token], first: int, last: int) -> bool:
    def text(start: int, end: int) -> str:
        return "".join(token.content for token in tokens[max(start, 0) : end] if token.type == "text")

    inside, before, after = text(first + 1, last), text(first - 1, first)[-1:], text(last + 1, last + 2)[:1]
    in_a_word = inside.isascii() and _IDENTIFIER.search(before + after)
    return bool(in_a_word or (tokens[first].tag == "em" and _CODE_LIKE.search(inside)))


def _restore_cells(state: Any) -> None:
    """Re-splits each table row that has too many `|`, as with `a || b`. Markdown would drop its last cells."""
    lines, cells, row = state.src.split("\n"), list[Token](), ""
    for token in state.tokens:
        if token.type == "tr_open":
            cells, row = [], lines[token.map[0]].lstrip(" \t>").strip().removeprefix("|").removesuffix("|")
        elif token.type == "inline":
            cells.append(token)
        elif token.type == "tr_close" and len(re.findall(r"(?<!\\)\|", row)) >= len(cells):
            texts = re.findall(r"(?:^|\|)((?:`[^`]*`|\$[^\s$][^$]*(?<!\s)\$|\\\||\|\||[^|])*)", row)
            texts[len(cells) - 1 :] = ["|".join(texts[len(cells) - 1 :])]
            for cell, text in zip(cells, [*texts, *[""] * len(cells)], strict=False):
                cell.content = text.strip().replace("\\|", "|")


def _parser() -> MarkdownIt:
    # Reference definitions are off because they vanish, and entities because `&lt;` would change.
    parser = MarkdownIt("commonmark", {"html": False, "breaks": True})
    parser.enable(["table", "strikethrough"]).disable(["image", "reference", "entity"])
    parser.block.ruler.before("fence", "formula", _formula_block, _INTERRUPTS)
    parser.block.ruler.before("fence", "unfenced_code", _unfenced_code, _INTERRUPTS)
    parser.block.ruler.at("blockquote", _quote, _INTERRUPTS)
    parser.core.ruler.after("block", "cells", _restore_cells)
    parser.inline.ruler.before("escape", "formula", _inline_formula)
    parser.inline.ruler.before("escape", "literal", _literal)
    parser.inline.ruler.at("newline", _line_break)
    parser.inline.ruler.at("emphasis", _stars)
    parser.core.ruler.after("inline", "stars", _restore_stars)
    parser.add_render_rule("fence", _render_code)
    parser.add_render_rule("code_block", _render_code)
    parser.add_render_rule("link_open", _render_link)
    parser.add_render_rule("formula", _render_formula)
    return parser


_PARSER = _parser()
