"""Chat templates: transformers' dialect of Jinja, in a sandbox with limits on time and size."""

import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache
from types import FrameType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

from tokenpace.engine.core.errors import InputError, brief
from tokenpace.engine.core.request import MAX_PROMPT_CHARACTERS

TIME_LIMIT_S = 2.0
_MAX_OUTPUT = 2 * MAX_PROMPT_CHARACTERS
_MAX_INTEGER_BITS = 4096


class TemplateRefusal(InputError):
    """The template itself rejects these messages."""


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "+"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if _is_too_large(operator, left, right):
            raise SecurityError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


def _is_too_large(operator: str, left: Any, right: Any) -> bool:
    if isinstance(left, int) and isinstance(right, int):
        bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
        return bits > _MAX_INTEGER_BITS
    sizes = [len(x) if isinstance(x, str | list | tuple) else x for x in (left, right)]
    if not all(isinstance(size, int) for size in sizes):
        return False
    return (sizes[0] + sizes[1] if operator == "+" else sizes[0] * sizes[1]) > _MAX_OUTPUT


def _refuse(message: str) -> NoReturn:
    raise TemplateRefusal(f"The chat template refuses this conversation: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which a model must not see."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def sandbox() -> jinja2.Environment:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    return environment


@lru_cache(maxsize=32)
def compile_template(source: str) -> jinja2.Template:
    try:
        return sandbox().from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"Chat template, line {error.lineno}: {error.message}") from None
    except (RecursionError, SyntaxError):
        raise InputError("The chat template is nested too deeply. Simplify it.") from None


@contextmanager
def _time_limit() -> Iterator[None]:
    """Jinja has no timeout, and an empty loop calls no hook, so trace the template's own lines."""
    deadline = time.monotonic() + TIME_LIMIT_S

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        if frame.f_code.co_filename != "<template>":
            return None
        if time.monotonic() > deadline:
            raise SecurityError(f"it ran for more than {TIME_LIMIT_S:g} s")
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


def render_limited(template: jinja2.Template, variables: Mapping[str, Any]) -> str:
    """Within the limits on time and size. Whatever the template raises comes through."""
    parts, size = [], 0
    with _time_limit():
        for part in template.generate(variables):
            parts.append(part)
            size += len(part)
            if size > _MAX_OUTPUT:
                raise SecurityError(f"it wrote more than {_MAX_OUTPUT:,} characters")
    return "".join(parts).encode().decode()  # an escape in the template can spell half a character


def render_template(source: str, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
    """`variables` are the tokenizer's named tokens, its tools and any switches."""
    template = compile_template(source)
    standard = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
    try:
        return render_limited(template, {**standard, **variables})
    except TemplateRefusal:
        raise
    except Exception as error:
        raise InputError(f"The chat template failed ({brief(error)}). Fix it or choose another.") from None
