"""Keeps control tokens that someone typed, such as `<|im_end|>`, from acting as control tokens.

A mark is inserted into each typed control token before the template sees it. The rendered prompt is split at the marks,
and the pieces are tokenised separately, so no piece holds the whole token. This needs nothing of a tokenizer but
`encode`, and a prompt without marks is tokenised in one piece.
"""

import re
import secrets
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any

from tokenpace.engine.text.tokenizer import Tokenizer

# The mark has only digits, so that a template's `tojson`, `upper` or `trim` leaves it as it is.
_MARK = str(10**23 + secrets.randbelow(9 * 10**23))
_MOST_NESTED_SPELLINGS, _LONGEST_SPELLING = 4, 200
_MARKUP = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_LAST_WORD_END = re.compile(r".*[^\W_](?=[\W_]+\Z)", re.DOTALL)


class ControlTokens:
    """A tokenizer's special tokens, and the other single tokens that a template writes as markup.

    DeepSeek's `<｜User｜>` and Qwen's `<tool_response>` are not marked special, and steer the model all the same.
    """

    def __init__(self, tokenizer: Tokenizer, template: str = "", allowed: Collection[str] = ()) -> None:
        markup = {token for token in _markup_in(template) if tokenizer.token_id(token) is not None}
        self._pattern = _pattern_of(frozenset(tokenizer.special_tokens | markup).difference(allowed))

    def quote(self, value: Any) -> Any:
        """Marks the control tokens in a text, or in all the texts of nested lists and dictionaries."""
        if isinstance(value, dict):
            return {self.quote(key): self.quote(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.quote(inner) for inner in value]
        for _ in range(_MOST_NESTED_SPELLINGS if isinstance(value, str) else 0):
            value, found = self._pattern.subn(_marked, value)
            if not found:
                break
        return value


def encode_quoted(tokenizer: Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    """Tokenises a text that holds quoted parts: their control tokens become ordinary tokens."""
    first, *rest = text.split(_MARK)
    ids = tokenizer.encode(first, add_special_tokens)
    # Some tokenizers put a space before any text, so each further piece is read after a letter that is then dropped.
    lead = tokenizer.encode("a", False) if rest else []
    for piece in rest:
        after = tokenizer.encode(f"a{piece}", False)
        ids += after[len(lead) :] if after[: len(lead)] == lead else tokenizer.encode(piece, False)
    return ids


def _marked(found: re.Match[str]) -> str:
    """Inserts the mark before a token's closing punctuation, as in `<|im_end` + `|>`, where tokenizers split anyway."""
    cut = word.end() if (word := _LAST_WORD_END.match(found[0])) else 1
    return found[0][:cut] + _MARK + found[0][cut:]


@lru_cache(maxsize=32)
def _markup_in(template: str) -> frozenset[str]:
    return frozenset(_MARKUP.findall(template))


@lru_cache(maxsize=32)
def _pattern_of(spellings: frozenset[str]) -> re.Pattern[str]:
    usable = [each for each in spellings if 1 < len(each) <= _LONGEST_SPELLING and each.strip() and not each.isalnum()]
    return re.compile(_alternatives(usable) if usable else "(?!)")


def _alternatives(spellings: Iterable[str]) -> str:
    """Writes a pattern as a trie, so that thousands of spellings cost no more to search for than one."""
    tails: dict[str, list[str]] = {}
    for spelling in spellings:
        tails.setdefault(spelling[:1], []).append(spelling[1:])
    if "" in tails:
        return ""
    branches = [re.escape(first) + _alternatives(rest) for first, rest in sorted(tails.items())]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
