"""Renders chat and prompt templates, in transformers' dialect of Jinja, within limits on time and memory.

A template comes from a model's repository or from a visitor, so it is not trusted. Jinja's sandbox keeps it from
Python's objects, and this module charges every value that it builds to a budget. An operation that can multiply a
value's size is checked before it runs.
"""

import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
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
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from tokenpace.engine.core.errors import InputError, brief
from tokenpace.engine.core.request import MAX_PROMPT_CHARACTERS

TIME_LIMIT_S = 2.0
_MESSAGES_IN_THE_TIME_LIMIT = 150  # a longer chat gets more, since some templates scan it all for each message
_MAX_VALUE_CHARACTERS = 2 * MAX_PROMPT_CHARACTERS
_MAX_TOTAL_BYTES = 256 * 2**20
_MAX_INTEGER_BITS = 4096
_MAX_ITEMS = 100_000
_MAX_STEPS = 10**9
_MAX_DATE_LAYOUT = 200
_ITEM_CHARACTERS = 4  # the least that an item adds to a printed list
_CHARGE = "tokenpace_charge"
# These filters and methods make a result whose size is set by a numeric argument, or by an argument times the input.
_PADDING = {"center", "ljust", "rjust", "zfill", "batch", "slice", "round", "to_bytes"}
_MULTIPLYING = {"indent", "expandtabs", "wordwrap", "translate", "join", "sum"}
_SPLITTING = {"list", "sort", "unique", "groupby", "map", "select", "reject", "selectattr", "rejectattr", "fromkeys"}
_SPLITTING |= {"batch", "slice"}
# These can take as many steps as the product of two lengths, in one call that the time limit cannot interrupt.
_SCANNING = {"trim", "strip", "lstrip", "rstrip", "rfind", "rindex", "rsplit", "rpartition"}
_LOOKING_UP = {"get", "default", "d", "first", "last", "attr"}  # these return a value that exists already

_spent_bytes: ContextVar[int] = ContextVar("spent_bytes", default=0)


class TemplateTooCostly(InputError):
    """The template exceeded its limit on time or memory."""

    code = "template_too_costly"


class _OverLimit(SecurityError):
    """A limit was exceeded during rendering."""


def _size(value: Any) -> int:
    """Estimates a value's printed length, counting a shared part each time that it occurs. Stops past the limit."""
    size, waiting = 0, [value]
    while waiting and size <= _MAX_VALUE_CHARACTERS:
        value = waiting.pop()
        if isinstance(value, str | bytes):
            size += len(value)
        elif isinstance(value, int):
            size += value.bit_length() // 3
        elif isinstance(value, dict | list | tuple):
            size += _ITEM_CHARACTERS * len(value)
            waiting += [*value, *value.values()] if isinstance(value, dict) else value
        elif hasattr(value, "mapping") and type(value).__name__.startswith("dict_"):
            waiting.append(list(value))
    return size


def _require(size: int, limit: int = _MAX_VALUE_CHARACTERS) -> None:
    if size > limit:
        raise _OverLimit("it makes a value that is too large")


def _charged(value: Any) -> Any:
    """Returns a value that the template has built, once it has been charged to the budget."""
    _require(size := _size(value))
    _require(value.bit_length() if isinstance(value, int) else 0, _MAX_INTEGER_BITS)
    # A list of texts, as from `split`, holds new strings. Any other container holds values that were charged already.
    cost = size if isinstance(value, list) and len(value) > 2 and isinstance(value[0], str) else 0
    _spent_bytes.set(_spent_bytes.get() + cost + sys.getsizeof(value))
    _require(_spent_bytes.get(), _MAX_TOTAL_BYTES)
    return value


def _joined(parts: Iterable[str]) -> str:
    kept, size = [], 0
    for part in parts:
        _require(size := size + len(part))
        kept.append(part)
    return _charged("".join(kept))


def _check_growth(name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """Refuses a filter or a method whose result could be far larger than what it is given."""
    if isinstance(subject, str | bytes):
        if name in _SPLITTING:  # each character would become an object
            _require(len(subject), _MAX_ITEMS)
        if name in _SCANNING:
            _require(len(subject) * _size(list(arguments)), _MAX_STEPS)
    if name not in (*_PADDING, *_MULTIPLYING, "replace", "format", "format_map", "%", "fromkeys"):
        return
    sizes = [abs(each) if isinstance(each, int) else _size(each) for each in arguments]
    if name in _PADDING:
        _require(max(sizes, default=0), _MAX_ITEMS)
    elif name == "replace" and len(arguments) > 1:
        text = subject.decode("latin-1") if isinstance(subject, bytes) else str(subject)
        _require((text.count(arguments[0]) if isinstance(arguments[0], str) else len(text) + 1) * max(sizes))
    elif name == "join":
        _require(len(subject) * max(sizes, default=0))
    elif name in ("format", "format_map", "%"):
        layout = str(subject)
        widths = [int(digits[:20]) for digits in re.findall(r"\d+", "".join(re.findall(r"%[^a-z%]*|\{[^}]*", layout)))]
        if "*" in layout or re.search(r"\{[^}]*\{", layout):  # an argument gives the width
            widths += [int(digits[:20]) for digits in re.findall(r"\d+", str(arguments))]
        _require((layout.count("%") + layout.count("{")) * max([*widths, *map(_size, arguments), 0]))
    else:
        _require(max(1, _size(subject)) * max(sizes, default=0), _MAX_TOTAL_BYTES // 4)


def _listed(items: Any) -> list[Any]:
    _check_growth("list", items, ())
    return _charged(list(items))


def _limited_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @jinja2.pass_context  # this also keeps Jinja from running the filter while it compiles, outside the limits
    def limited(context: Context, subject: Any, *arguments: Any, **options: Any) -> Any:
        subject = _listed(subject) if name in ("join", "sum") else subject
        _check_growth(name, subject, [*arguments, *options.values()])
        result = Context.call(context, function, subject, *arguments, **options)
        return result if name in _LOOKING_UP or result is subject else _charged(result)

    return limited


class _OpaqueNamespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # namespaces can hold each other many times over, so their contents are never printed


class _ChargeExpressions(NodeTransformer):
    """Charges the memory budget for expressions that Jinja's sandbox has no hook for, such as literals and slices."""

    def generic_visit(self, node: nodes.Node, *arguments: Any, **options: Any) -> nodes.Node:
        node = super().generic_visit(node, *arguments, **options)
        if unpacked := getattr(node, "dyn_args", None):  # as in f(*items)
            node.dyn_args = nodes.Filter(unpacked, "list", [], [], None, None, lineno=node.lineno)  # type: ignore[attr-defined]
        if isinstance(node, nodes.Concat):
            return nodes.Filter(nodes.List(node.nodes), "join", [], [], None, None, lineno=node.lineno)
        is_literal = isinstance(node, nodes.List | nodes.Dict) or (isinstance(node, nodes.Tuple) and node.ctx == "load")
        is_slice = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        is_collected = isinstance(node, nodes.Name) and node.ctx == "load" and node.name in ("varargs", "kwargs")
        if is_literal or is_slice or is_collected:
            return nodes.Filter(node, _CHARGE, [], [], None, None, lineno=node.lineno)
        return node


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "+", "%"})
    concat = staticmethod(_joined)

    def compile(self, source: Any, *arguments: Any, **options: Any) -> Any:
        tree = _ChargeExpressions().visit(self.parse(source) if isinstance(source, str) else source)
        return super().compile(tree.set_environment(self), *arguments, **options)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            _require(bits, _MAX_INTEGER_BITS)
        elif operator == "*" and (isinstance(left, int) or isinstance(right, int)):
            _require(left * _size(right) if isinstance(left, int) else right * _size(left))
        elif operator == "%" and isinstance(left, str | bytes):
            _check_growth(operator, left, [right])
        return _charged(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        name, subject = getattr(method, "__name__", ""), getattr(method, "__self__", None)
        given = [*arguments, *(value for key, value in options.items() if key not in ("_loop_vars", "_block_vars"))]
        if name in ("join", "fromkeys") and arguments:  # these take their items as an argument
            arguments = (_listed(arguments[0]), *arguments[1:])
            subject, given = arguments[0], [subject, *given[1:]]
        _check_growth(name, subject, given)
        result = super().call(context, function, *arguments, **options)
        return result if name in _LOOKING_UP else _charged(result)


def _refuse(message: str) -> NoReturn:
    raise InputError(f"The chat template refuses this conversation: {message}", "template_refuses", field="template")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's own filter, which escapes HTML characters that a model must see as they are."""
    _require(max((abs(each) if isinstance(each, int) else _size(each) for each in options.values()), default=0), 100)
    if options:
        return _joined(json.JSONEncoder(ensure_ascii=ensure_ascii, **options).iterencode(value))
    return json.dumps(value, ensure_ascii=ensure_ascii)


def _format_now(layout: str) -> str:
    _require(len(layout), _MAX_DATE_LAYOUT)
    return datetime.now().strftime(layout)


def sandbox() -> jinja2.Environment:
    """Returns an environment for untrusted templates. Render them with `render_limited`."""
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"])
    filters = {**environment.filters, "tojson": _to_json}
    for name in ("urlize", "pprint"):  # no prompt needs these, and their results are hard to bound
        del filters[name]
    environment.filters = {name: _limited_filter(name, function) for name, function in filters.items()}
    environment.filters[_CHARGE] = jinja2.pass_context(lambda context, value: _charged(value))
    del environment.globals["lipsum"]
    environment.globals |= {"raise_exception": _refuse, "strftime_now": _format_now, "namespace": _OpaqueNamespace}
    return environment


@lru_cache(maxsize=32)
def compile_template(source: str) -> jinja2.Template:
    try:
        return sandbox().from_string(source)
    except jinja2.TemplateSyntaxError as error:
        message = f"Chat template, line {error.lineno}: {error.message}"
    except (RecursionError, SyntaxError):
        message = "The chat template is nested too deeply. Simplify it."
    raise InputError(message, "template_invalid", field="template")


def render_limited(template: jinja2.Template, variables: Mapping[str, Any], messages: int = 0) -> str:
    """Renders a sandboxed template within the limits on time and memory. The template's own errors are not caught."""
    limit_s = TIME_LIMIT_S * max(1, messages / _MESSAGES_IN_THE_TIME_LIMIT)
    deadline = time.thread_time() + limit_s
    next_check = time.monotonic() + limit_s

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        """Stops the template at its deadline. Jinja has no timeout, and an empty loop calls no hook."""
        nonlocal next_check
        if time.monotonic() > next_check:  # a busy machine is not the template's fault, so processor time decides
            if (left_s := deadline - time.thread_time()) <= 0:
                raise _OverLimit(f"it ran for more than {limit_s:g} s")
            next_check = time.monotonic() + left_s
        return trace if frame.f_code.co_filename == "<template>" else None

    _spent_bytes.set(0)
    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        text = _joined(template.generate(variables))
    finally:
        sys.settrace(previous)
    return text.encode().decode()  # this refuses a lone surrogate, which an escape in the template can produce


def render_template(source: str, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
    """Renders a chat template. `variables` are the tokenizer's named tokens, the tools and any switches."""
    template = compile_template(source)
    standard = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
    try:
        return render_limited(template, {**standard, **variables}, len(messages))
    except InputError:  # the template's own refusal
        raise
    except _OverLimit as error:
        message = f"The chat template was stopped: {error}. Fix it or choose another."
        raise TemplateTooCostly(message, field="template") from None
    except Exception as error:
        message = f"The chat template failed ({brief(error)}). Fix it or choose another."
        raise InputError(message, "template_failed", field="template") from None
