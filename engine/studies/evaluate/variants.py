"""Prompt templates: a row's columns, put into the user's own words."""

import re
from collections.abc import Mapping
from typing import Any

import jinja2
from jinja2 import meta

from tokenpace.engine.core.errors import InputError, brief
from tokenpace.engine.datasets.cells import normal
from tokenpace.engine.text.templates import render_limited, sandbox

_PLACE = re.compile(r"\{\{\s*\w+\s*\}\}")


def variable_name(column: str) -> str:
    return re.sub(r"\W", "_", normal(column))


def only_names_columns(source: str) -> bool:
    """Whether a template runs no code: each pair of braces holds a column's name and nothing else."""
    return not re.search(r"\{[{%#]", _PLACE.sub(" ", source))


class Variant:
    def __init__(self, source: str, name: str) -> None:
        self._called = f"Prompt {name}" if name else "The prompt"
        environment = sandbox().overlay(undefined=jinja2.StrictUndefined)
        try:
            self._template = environment.from_string(source)
            self.variables = sorted(meta.find_undeclared_variables(environment.parse(source)), key=source.find)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"{self._called}, line {error.lineno}: {str(error.message).rstrip('.')}. Write a column as "
                "{{name}}, with _ for a space in its name."
            ) from error
        except (RecursionError, SyntaxError) as error:
            raise InputError(f"{self._called} is nested too deeply. Simplify it.") from error
        if not self.variables:
            raise InputError(
                f"{self._called} names no column, so every case would be the same: {source[:80]!r}. "
                "Write a column as {{text}}."
            )

    def render(self, row: Mapping[str, Any]) -> str:
        """A cell is only ever a value, so braces in it stay text."""
        cells = {variable_name(name): "" if value is None else value for name, value in row.items()}
        if missing := [name for name in self.variables if variable_name(name) not in cells]:
            raise InputError(f"{self._called} names {missing[0]!r}, and the columns are {', '.join(cells)[:200]}.")
        try:
            return render_limited(self._template, {name: cells[variable_name(name)] for name in self.variables})
        except Exception as error:
            raise InputError(f"{self._called} failed ({brief(error)}).") from error
