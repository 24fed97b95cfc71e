"""Flags that several commands share. A flag's Python name is that of the request field that it sets."""

import dataclasses
import functools
import inspect
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import click
from typer import Option

import tokenpace
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.files import TextFile, read_text
from tokenpace.ui.cli.output import say
from tokenpace.ui.wording.typed import PARSERS, read_typed

_CHECK_HELP = (
    "How a reply is judged: auto (the default, chosen from the expected answers), label, answer, number, json, "
    "json:PATH, tool, choice, exact, contains, regex, regex:PATTERN or judge:RUBRIC."
)
_PROMPT_HELP = (
    "A prompt template such as 'Label this: {{text}}', or a file that holds one. Repeat it to compare several."
)
_TARGET_HELP = "What to run: MODEL, MODEL@DEVICE, MODEL@DEVICE/PRECISION, MODEL@ENDPOINT or task:NAME."

AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON value, and nothing else.")]
RawOption = Annotated[bool, Option("--raw", help="Have the model continue the text, with no chat template.")]
FreshOption = Annotated[bool, Option("--fresh", help="Measure everything again, and reuse no earlier result.")]
TargetOption = Annotated[str, Option("--model", "-m", metavar="TARGET", help=_TARGET_HELP)]
OfferedOption = Annotated[
    list[str] | None,
    Option("--model", "-m", metavar="TARGET", help="Offer this target; the page opens on the first. Repeatable."),
]
YesOption = Annotated[bool, Option("--yes", "-y", help="Do not ask first.")]
SystemOption = Annotated[str | None, Option(help="The system prompt: standing instructions for the model.")]
ColumnOption = Annotated[
    str | None, Option(help="The column or JSON key that holds the prompts. Default: found by its name.")
]
ToolsOption = Annotated[
    Path | None, Option(metavar="FILE", help="A JSON list of the tools that the model may call, in OpenAI's form.")
]
SchemaOption = Annotated[Path | None, Option(metavar="FILE", help="Make every reply JSON that fits this schema.")]
MaxMemoryOption = Annotated[
    str | None, Option(metavar="SIZE", help="The most memory that a process running the target may take, such as 2GB.")
]
ReportOption = Annotated[
    list[Path] | None,
    Option("--output", "-o", metavar="FILE", help="Write the report as one .html file, or as .md. Repeatable."),
]
TokenizerOption = Annotated[
    str | None, Option(metavar="MODEL", help="Take the tokenizer from this model, for a folder that has none.")
]
EndpointOption = Annotated[
    list[str] | None,
    Option(metavar="NAME=URL", help="Name an OpenAI-compatible server, so that MODEL@NAME is a target. Repeatable."),
]


class Flags:
    """The base of a dataclass of flags. A command with a parameter of such a type takes all of its flags."""

    def fields(self) -> dict[str, Any]:
        return read_flags(**vars(self))


@dataclass
class CaseOptions(Flags):
    """The flags that say how cases are asked and judged."""

    prompts: Annotated[list[str] | None, Option("--prompt", "-p", help=_PROMPT_HELP)] = None
    column: ColumnOption = None
    expected: Annotated[
        str | None,
        Option(metavar="COLUMN", help="The column with the right answers. Default: expected, answer, label or output."),
    ] = None
    check: Annotated[str | None, Option(help=_CHECK_HELP)] = None
    judge: Annotated[
        str | None, Option(metavar="TARGET", help="The local or remote model that applies the rubric of judge:RUBRIC.")
    ] = None
    choices: Annotated[
        str | None, Option(metavar="A,B…", help="The answers that the check choice picks from. Default: all expected.")
    ] = None
    tools: ToolsOption = None
    raw: RawOption = False


@dataclass
class EngineOptions(Flags):
    """The flags that say how Tokenpace itself is set up for one command."""

    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Let a model run Python code of its own.")
    ] = False
    memory_budget: Annotated[
        str | None,
        Option(metavar="SIZE", help="The memory that loaded models share, such as 8GB. Default: 80% of the machine's."),
    ] = None
    endpoint: EndpointOption = None

    def open(self) -> "tokenpace.Engine":
        pairs = [text.partition("=") for text in self.endpoint or ()]
        urls = {name: url for name, equals, url in pairs if equals}
        if len(urls) < len(pairs):  # the error does not quote the flag, which may hold a key
            raise InputError("Give each --endpoint a name of its own, as in --endpoint vllm=http://localhost:8000/v1.")
        trust = self.trust_remote_code
        return tokenpace.Engine(memory_budget=self.memory_budget, trust_remote_code=trust, endpoints=urls)


PlainEngine = Annotated["tokenpace.Engine", None]
"""A command with a parameter `engine` of this type gets an engine that is closed when it ends."""
EngineWithFlags = Annotated["tokenpace.Engine", EngineOptions]
"""A command with a parameter `engine` of this type also takes the flags that set the engine up."""


@dataclass
class PromptOptions(Flags):
    """The flags that say how messages are turned into a prompt."""

    system: SystemOption = None
    template: Annotated[
        str | None, Option(help="A chat template in place of the model's own: a preset's name, a Jinja file or Jinja.")
    ] = None
    tokenizer: TokenizerOption = None


@dataclass
class SamplingOptions(Flags):
    """The flags that say how a reply is written."""

    preset: Annotated[
        str | None, Option("--sampling", metavar="PRESET", help="Start from a sampling preset, such as greedy.")
    ] = None
    max_tokens: Annotated[
        int | None, Option(help="The longest reply, in tokens. Default: 512, plus room for a model that thinks.")
    ] = None
    temperature: Annotated[
        float | None,
        Option(help="How varied replies are. 0 always takes the likeliest token. Default: the model's own."),
    ] = None
    top_k: Annotated[int | None, Option(help="Sample only from this many of the likeliest tokens. 0 is off.")] = None
    top_p: Annotated[
        float | None, Option(help="Sample only from the likeliest tokens whose probabilities add up to this. 0 is off.")
    ] = None
    min_p: Annotated[
        float | None, Option(help="Leave out tokens with less than this share of the top probability. 0 is off.")
    ] = None
    repetition_penalty: Annotated[
        float | None, Option(help="Above 1, makes tokens that are already in the text less likely.")
    ] = None
    seed: Annotated[int | None, Option(help="The same seed gives the same reply. Default: random.")] = None
    stop: Annotated[list[str] | None, Option(help="End the reply before this text. Repeatable.")] = None
    stop_token: Annotated[
        list[str] | None,
        Option(metavar="ID", help="End the reply before this token, or a sequence such as 13,13. Repeatable."),
    ] = None
    eos_token: Annotated[int | None, Option(metavar="ID", help="Use this end token instead of the model's.")] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Write on past the end token, to --max-tokens.")] = False
    no_kv_cache: Annotated[
        bool, Option("--no-kv-cache", help="Read the whole text again at each step, to see what the cache saves.")
    ] = False
    speculate: Annotated[
        bool | None,
        Option("--speculate/--no-speculate", help="Use speculative decoding. Default: on for a reply that runs alone."),
    ] = None
    draft: Annotated[
        str | None,
        Option(metavar="TARGET", help="A smaller model with the same tokenizer, for speculative decoding."),
    ] = None
    json_schema: SchemaOption = None
    think: Annotated[
        bool | None,
        Option(
            "--think/--no-think",
            help="Whether a thinking model thinks before it answers. Default: the model's own way.",
        ),
    ] = None
    reasoning_effort: Annotated[
        str | None, Option(metavar="LEVEL", help="How hard to think: low, medium or high, for a model that has levels.")
    ] = None
    thinking_tokens: Annotated[int | None, Option(help="End a model's thought after this many tokens.")] = None

    def settings(self, engine: "tokenpace.Engine") -> "tokenpace.Settings":
        from tokenpace.engine.core.settings import parse_token_sequence

        given = {name: value for name, value in vars(self).items() if name in tokenpace.Settings.model_fields}
        given |= {
            "stop_tokens": [parse_token_sequence(text) for text in self.stop_token] if self.stop_token else None,
            "ignore_eos": self.ignore_eos or None,
            "kv_cache": False if self.no_kv_cache else None,
        }
        base = engine.presets.load().settings(self.preset) if self.preset else tokenpace.Settings()
        return base.replace(**read_flags(**given))


def read_flags(**flags: Any) -> dict[str, Any]:
    """Returns a request's fields from flags of the same names. A flag that was not given is left out."""
    readers: dict[str, Callable[[Any], Any]] = {
        "prompts": lambda texts: [read_template(text) for text in texts],
        "template": _read_chat_template,
        "tools": read_saved_text,
        "json_schema": read_text,
    }
    fields: dict[str, Any] = {}
    for name, value in flags.items():
        if name in PARSERS and isinstance(value, str | list):
            text = value if isinstance(value, str) else " ".join(value)
            if not text.strip():  # as from an unset $VAR, which must not switch a limit off
                raise InputError("It is empty. Give a value, or leave the flag out.", field=name)
            fields |= read_typed(**{name: text})
        elif value is not None:
            fields[name] = readers[name](value) if name in readers else value
    return fields


def read_template(text: str) -> str:
    """Returns a prompt template, given either as itself or as the name of a file."""
    names_a_file = "{{" not in text and (os.path.isfile(text) or re.fullmatch(r"\S+\.\w{1,6}", text))  # noqa: PTH113
    return read_saved_text(Path(text)) if names_a_file else text


def _read_chat_template(text: str) -> str:
    """Returns a chat template's Jinja if it is given as the name of a file, and any other text as it is."""
    if "{" in text or not (os.path.isfile(text) or text.endswith((".jinja", ".j2"))):  # noqa: PTH113
        return text
    if "{" not in (template := read_text(Path(text))):
        raise InputError(f"{text} holds no Jinja. A chat template loops over `messages`.")
    return template


def read_saved_text(path: Path) -> str:
    """Returns a file's text without the trailing newline that editors and shells add."""
    file = TextFile(path)
    for note in file.notes:
        say(f"Warning: {note}")
    return "".join(file.lines()).removesuffix("\n")


def input_file(argument: str | Path) -> Path:
    """Returns the argument as a path. For "-", it returns a temporary copy of standard input."""
    if str(argument) != "-":
        return Path(argument)
    path = Path(click.get_current_context().with_resource(tempfile.TemporaryDirectory())) / "standard input"
    with path.open("wb") as file:
        shutil.copyfileobj(sys.stdin.buffer, file)
    return path


def for_typer(command: Callable[..., None]) -> Callable[..., None]:
    """Returns a command with the flat signature that Typer needs: each group of flags, and the engine, is unpacked."""
    groups: dict[str, Any] = {}
    flat: list[inspect.Parameter] = []
    parameters = inspect.signature(command).parameters
    for name, parameter in parameters.items():
        kind = parameter.annotation.__metadata__[0] if name == "engine" else parameter.annotation
        if dataclasses.is_dataclass(kind):
            groups[name] = kind
            flat += inspect.signature(groups[name]).parameters.values()
        elif name != "engine":
            flat.append(parameter)
    flat = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat]

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
        if "engine" not in parameters:
            return command(**values)
        with values.pop("engine", EngineOptions()).open() as engine:
            command(engine=engine, **values)

    vars(wrapper)["__signature__"] = inspect.Signature(flat)
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return wrapper
