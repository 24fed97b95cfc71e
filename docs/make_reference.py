"""Writes docs/reference.md from the code's help texts and docstrings: python docs/make_reference.py"""

import ast
import inspect
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import typer.main
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from tokenpace.engine.core.environment import PREFIX, Environment
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.hosting.limits import Limits
from tokenpace.ui.cli.main import app

PAGE = Path(__file__).with_name("reference.md")
SHARED_BY = 3
"""A flag or argument that this many commands take is listed once, and not under each."""

Row = tuple[str, str]


def listing(rows: Iterable[Row]) -> str:
    return "\n".join(f"- {name}: {text}" for name, text in rows)


def commands(command: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yields every command that can be run, with its whole name."""
    if not hasattr(command, "commands") or name == "tokenpace":
        yield name, command
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{name} {word}")


def flag_row(parameter: Any) -> Row:
    if parameter.param_type_name == "argument":
        return f"`{parameter.human_readable_name}`", parameter.help or ""
    value = "" if parameter.is_flag else f" {parameter.metavar or parameter.type.name.upper().removesuffix(' RANGE')}"
    text = parameter.help or ""
    if not parameter.is_flag and parameter.default not in (None, "") and "default" not in text.lower():
        text += f" Default: {parameter.default}."
    if parameter.envvar:
        text += f" Also `{parameter.envvar}`."
    return ", ".join(f"`{name}{value}`" for name in (*parameter.opts, *parameter.secondary_opts)), text


def command_sections() -> Iterator[str]:
    every = dict(commands(typer.main.get_command(app), "tokenpace"))
    rows = {name: [flag_row(each) for each in command.params] for name, command in every.items()}
    takers = defaultdict(list)
    for name, its_rows in rows.items():
        for row in its_rows:
            takers[row].append(name.removeprefix("tokenpace "))
    shared = defaultdict(list)
    for row, names in takers.items():
        if len(names) >= SHARED_BY:
            shared[tuple(names)].append(row)
    listed = set(itertools.chain.from_iterable(shared.values()))
    yield "## Commands\n\nMost also take some [shared flags and arguments](#shared-flags-and-arguments)."
    for name, command in every.items():
        arguments = [each.human_readable_name for each in command.params if each.param_type_name == "argument"]
        yield f"### {' '.join([name, *arguments])}\n\n{inspect.cleandoc(command.help)}"
        yield listing(row for row in rows[name] if row not in listed)
    yield "## Shared flags and arguments"
    for names_taking, its_rows in shared.items():
        yield f"For {', '.join(f'`{name}`' for name in names_taking)}:"
        yield listing(its_rows)


def field_rows(record: type[BaseModel]) -> Iterator[tuple[str, FieldInfo, str]]:
    """Yields each field that has a docstring, with that docstring, its range and its default."""
    definition = ast.parse(inspect.getsource(record)).body[0]
    assert isinstance(definition, ast.ClassDef)
    for pair in itertools.pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                field = record.model_fields[name]
                yield name, field, " ".join([*text.split(), *facts(field)])


def facts(field: FieldInfo) -> Iterator[str]:
    bound = {key: getattr(rule, key) for rule in field.metadata for key in ("ge", "le") if hasattr(rule, key)}
    if len(bound) == 2 and bound["le"] < 10**9:
        yield f"From {bound['ge']:,} to {bound['le']:,}."
    for rule in field.metadata:
        if hasattr(rule, "max_length"):
            yield f"Length: up to {rule.max_length:,}."
    if field.default and type(field.default) in (int, float, str):
        yield f"Default: {field.default}." if isinstance(field.default, str) else f"Default: {field.default:,}."


def variable_name(name: str, field: FieldInfo) -> str:
    return str(field.validation_alias or PREFIX + name.upper() + ("_NAME" if field.default == {} else ""))


def reference() -> str:
    def fields(record: type[BaseModel]) -> str:
        return listing((f"`{name}`", text) for name, _, text in field_rows(record))

    variables = ((f"`{variable_name(name, field)}`", text) for name, field, text in field_rows(Environment))
    parts = [
        "# Reference",
        "`python docs/make_reference.py` writes this page from the code. [Using Tokenpace](using.md) introduces it.",
        *command_sections(),
        "## Settings\n\nThe fields of `Settings` in Python, and of a sampling preset.",
        fields(Settings),
        "## Requests\n\nThe fields of `Request` in Python.",
        fields(Request),
        "## Limits of public mode\n\nSet them under `[limits]` in `config.toml`: see [Hosting](hosting.md).",
        fields(Limits),
        "## Environment variables\n\nHugging Face's `HF_HOME`, `HF_TOKEN` and `HF_HUB_OFFLINE` apply to downloads too.",
        listing(variables),
    ]
    return re.sub(r"\n{3,}", "\n\n", "\n\n".join(parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
