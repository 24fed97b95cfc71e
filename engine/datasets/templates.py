"""Prompt templates, which put a row's cells into the user's own wording."""

import re
from collections.abc import Mapping
from typing import Any

import jinja2
from jinja2 import meta

from tokenpace.engine.core.errors import InputError, brief
from tokenpace.engine.datasets.cells import column_key
from tokenpace.engine.text.templates import render_limited, sandbox

# Jinja would read headings such as "Ticket text", "e-mail" or "Price (USD)" as syntax errors or as expressions.
_HEADING = re.compile(r"(?<=\{\{) *+(?!-)((?:[\w ?#$€£%/&:]|(?<=\w)-(?=\w)|(?<= )\([^(){}]*\))++)(?=\}\}|\|)")
_CODE = re.compile(r"\sif\s|^not\s|\s[/%]\s*\d")
_PREFIX = "column__"
_PLACEHOLDER = re.compile(r"\{\{\s*\w+\s*\}\}")


def only_names_columns(source: str) -> bool:
    """Returns whether a template runs no code: each pair of braces holds a column's name and nothing else."""
    return not re.search(r"\{[{%#]", _PLACEHOLDER.sub(" ", _with_variables(source)))


class PromptTemplate:
    """A Jinja template over a row's columns. `name` is its letter, if an evaluation has several."""

    def __init__(self, source: str, name: str = "") -> None:
        self._title = f"Prompt {name}" if name else "The prompt"
        environment, source = sandbox().overlay(undefined=jinja2.StrictUndefined), _with_variables(source)
        try:
            self._template = environment.from_string(source)
            self._names = sorted(meta.find_undeclared_variables(environment.parse(source)), key=source.find)
        except jinja2.TemplateSyntaxError as error:
            raise self._refusal(
                f"has braces that cannot be read, on line {error.lineno}. "
                "Put a column's name between two pairs of them, as in {{text}}."
            ) from error
        except (RecursionError, SyntaxError) as error:
            raise self._refusal("is nested too deeply. Simplify it.") from error
        self.variables = [_column_of(name) for name in self._names]
        """The keys of the columns that the template uses, in the order in which they appear."""
        if not self.variables:
            raise self._refusal(
                f"names no column, so every case would be the same: {source[:80]!r}. Write a column as {{{{text}}}}."
            )

    def render(self, row: Mapping[str, Any]) -> str:
        """Fills in a row's cells. A cell is only ever a value, so braces in it stay text."""
        cells = {column_key(name): "" if value is None else value for name, value in row.items()}
        if missing := [name for name in self.variables if name not in cells]:
            raise self._refusal(f"names {missing[0]!r}, and the columns are {', '.join(row)[:200]}. Use one of those.")
        try:
            return render_limited(self._template, {name: cells[_column_of(name)] for name in self._names})
        except Exception as error:
            raise self._refusal(f"cannot be filled in ({brief(error)}).") from error

    def _refusal(self, problem: str) -> InputError:
        return InputError(f"{self._title} {problem}", "bad_prompt_template", field="prompts")


def _with_variables(source: str) -> str:
    """Rewrites each column heading between braces as a variable that Jinja accepts, by spelling it in hexadecimal."""

    def variable(found: re.Match[str]) -> str:
        heading = found[1].strip()
        return found[0] if heading.isidentifier() or _CODE.search(heading) else _PREFIX + heading.encode().hex()

    return _HEADING.sub(variable, source)


def _column_of(variable: str) -> str:
    is_heading = re.fullmatch(rf"{_PREFIX}((?:[0-9a-f]{{2}})+)", variable)
    return column_key(bytes.fromhex(is_heading[1]).decode(errors="replace") if is_heading else variable)
