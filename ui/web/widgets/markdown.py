"""A model's Markdown as HTML. Tags, images and dollar signs stay text; nothing runs or is fetched."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import pygments
from markdown_it import MarkdownIt
from markdown_it.rules_block import blockquote
from markdown_it.token import Token
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from tokenpace.ui.web.widgets import markup

MAX_HIGHLIGHTED_CHARACTERS = 20_000
LONG_BLOCK_CHARACTERS = 2000
_LITERAL = re.compile(
    r"""
      !\[                                      # an image
    | <(?!https?://)                           # vector<std::string>, which would become a link
    | (?<=[A-Za-z0-9])\*{1,2}(?=[A-Za-z0-9])   # 2*3*4 and a**2
    | \\(?![*_`|#\n])                          # paths and LaTeX
    | _+                                       # __init__; models write their emphasis with stars
    | \[(?![^\]]{0,500}\]\((?:https?://|mailto:))  # handlers[i](x)
    """,
    re.VERBOSE,
)
# Between two single stars, this is code: *p = *q, *.py and test_*, SELECT *, COUNT(*).
_CODE_LIKE = re.compile(r"^[.,)>]|[=;{}\[\]*/_<>]|\w\(|\([^)]*$|,$")
_IDENTIFIER = re.compile(r"[A-Za-z0-9_]")
_THINK_OPEN, _THINK_CLOSE = "<think>", "</think>"


def _code_block(renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    token = tokens[index]
    code = markup.escape(token.content)
    if token.info.strip() and not env.get("growing") and len(token.content) <= MAX_HIGHLIGHTED_CHARACTERS:
        with contextlib.suppress(ClassNotFound):  # no failure: any word can follow the fence
            lexer = get_lexer_by_name(token.info.split()[0], stripnl=False, ensurenl=False)
            code = pygments.highlight(token.content, lexer, HtmlFormatter(nowrap=True))
    return f'<div class="tp-code">{markup.button("Copy code", "copy-code")}<pre><code>{code}</code></pre></div>\n'


def _link_open(renderer: Any, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    tokens[index].attrs.update(target="_blank", rel="noopener noreferrer nofollow")
    return renderer.renderToken(tokens, index, options, env)


def _literal(state: Any, silent: bool) -> bool:
    """Keeps as text what Markdown would swallow."""
    match = _LITERAL.match(state.src, state.pos, state.posMax)
    if not match:
        return False
    if not silent:
        state.pending += match[0]
    state.pos = match.end()
    return True


def _line_break(state: Any, silent: bool) -> bool:
    """Markdown's own rule drops the next line's indentation, which code outside a fence needs."""
    if state.src[state.pos] != "\n":
        return False
    if not silent:
        state.push("softbreak", "br", 0)
    state.pos += 1
    return True


def _quote(state: Any, start: int, end: int, silent: bool) -> bool:
    """Python's prompt is no quotation."""
    is_prompt = state.src.startswith(">>>", state.bMarks[start] + state.tShift[start])
    return not is_prompt and blockquote(state, start, end, silent)


def _restore_stars(state: Any) -> None:
    """Gives back the stars of what was taken for emphasis and is code."""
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

    in_a_word = _IDENTIFIER.search(text(first - 1, first)[-1:] + text(last + 1, last + 2)[:1])
    return bool(in_a_word or (tokens[first].tag == "em" and _CODE_LIKE.search(text(first + 1, last))))


def _parser() -> MarkdownIt:
    # Reference definitions are off because they vanish, and entities because `&lt;` would change.
    parser = MarkdownIt("commonmark", {"html": False, "breaks": True})
    parser.enable(["table", "strikethrough"]).disable(["image", "reference", "entity"])
    parser.inline.ruler.before("escape", "literal", _literal)
    parser.inline.ruler.at("newline", _line_break)
    parser.block.ruler.at("blockquote", _quote, {"alt": ["paragraph", "reference", "blockquote", "list"]})
    parser.core.ruler.after("inline", "stars", _restore_stars)
    parser.add_render_rule("fence", _code_block)
    parser.add_render_rule("code_block", _code_block)
    parser.add_render_rule("link_open", _link_open)
    return parser


_PARSER = _parser()


def render_markdown(text: str) -> str:
    return _PARSER.render(text)


class GrowingMarkdown:
    """Renders a text that only grows. Blocks that can no longer change are rendered once."""

    def __init__(self) -> None:
        self._settled_html = ""
        self._settled_length = 0
        self._html = ""
        self._rendered_length = 0

    def render(self, text: str) -> str:
        """One long list or table never settles, so it is parsed now and then, with newer text added plain."""
        open_length, new = self._rendered_length - self._settled_length, text[self._rendered_length :]
        if open_length > LONG_BLOCK_CHARACTERS and len(new) < open_length // 20:
            return f'{self._html}<span class="tp-plain">{markup.escape(new)}</span>'
        self._html, self._rendered_length = self._render(text), len(text)
        return self._html

    def _render(self, text: str) -> str:
        tail = text[self._settled_length :]
        tokens = _PARSER.parse(tail)
        starts = [(i, t.map[0]) for i, t in enumerate(tokens) if t.level == 0 and t.nesting >= 0 and t.map]
        # The last block is still open, and until its first line is whole it can rejoin the one before.
        if len(starts) > 2:
            first_open, line = starts[-2]
            self._settled_html += _PARSER.renderer.render(tokens[:first_open], _PARSER.options, {})
            self._settled_length += list(re.finditer(r"\r\n?|\n", tail))[line - 1].end()
            tokens = tokens[first_open:]
        return self._settled_html + _PARSER.renderer.render(tokens, _PARSER.options, {"growing": True})


def split_thinking(text: str, prompt: str = "") -> tuple[str | None, str]:
    """A reply's reasoning, if it has any, and its answer. Some templates open the tag in the prompt."""
    if text.lstrip().startswith(_THINK_OPEN):
        text = text.lstrip().removeprefix(_THINK_OPEN)
    elif not prompt.rstrip().endswith(_THINK_OPEN):
        return None, text
    thinking, _, answer = text.partition(_THINK_CLOSE)
    return thinking, answer
