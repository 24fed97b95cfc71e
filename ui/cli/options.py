"""Flags that several commands share."""

import dataclasses
import functools
import inspect
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.files import read_text
from tokenpace.ui.cli.stdin import read_saved_text
from tokenpace.ui.wording.typed import read_typed

if TYPE_CHECKING:
    from tokenpace.engine.core.settings import Settings
    from tokenpace.engine.engine import Engine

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
ImageOption = Annotated[
    list[Path] | None, Option("--image", metavar="FILE", help="A picture to show to a vision model. Repeatable.")
]
TokenizerOption = Annotated[
    str | None, Option(metavar="MODEL", help="Take the tokenizer from this model, for a folder that has none.")
]
EndpointOption = Annotated[
    list[str] | None,
    Option(metavar="NAME=URL", help="Name an OpenAI-compatible server, so that MODEL@NAME is a target. Repeatable."),
]


@dataclass
class CaseOptions:
    """The flags that say how cases are asked and judged."""

    prompt: Annotated[list[str] | None, Option("--prompt", "-p", help=_PROMPT_HELP)] = None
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

    def fields(self) -> dict[str, Any]:
        return read_typed(choices=self.choices) | {
            "prompts": [read_template(text) for text in self.prompt or ()],
            "column": self.column,
            "expected": self.expected,
            "check": self.check,
            "judge": self.judge,
            "tools": read_saved_text(self.tools) if self.tools else (),
            "raw": self.raw,
        }


@dataclass
class LimitOptions:
    """The flags that say what a target must achieve to be recommended."""

    min_accuracy: Annotated[
        str | None, Option(metavar="SHARE", help="The least share of right answers, such as 0.8 or 80%.")
    ] = None
    max_p95: Annotated[
        str | None, Option(metavar="SECONDS", help="The time within which 95% of replies must come, such as 1.5.")
    ] = None
    max_memory: MaxMemoryOption = None
    users: Annotated[
        list[str] | None, Option(metavar="N,N…", help="Also try with these numbers of people asking at the same time.")
    ] = None

    def fields(self) -> dict[str, Any]:
        limits = {"min_accuracy": self.min_accuracy, "max_p95_s": self.max_p95, "max_memory": self.max_memory}
        if empty := [field for field, text in limits.items() if text is not None and not text.strip()]:
            raise InputError(
                "It is empty. Give a value, or leave the flag out.", field=empty[0]
            )  # as from an unset $VAR
        return read_typed(**limits, users=" ".join(self.users or ()))


@dataclass
class EngineOptions:
    """The flags that say how Tokenpace itself is set up for one command."""

    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Let a model run Python code of its own.")
    ] = False
    memory_budget: Annotated[
        str | None,
        Option(metavar="SIZE", help="The memory that loaded models share, such as 8GB. Default: 80% of the machine's."),
    ] = None
    endpoint: EndpointOption = None

    def open(self) -> "Engine":
        from tokenpace.engine.engine import Engine

        pairs = [text.partition("=") for text in self.endpoint or ()]
        urls = {name: url for name, equals, url in pairs if equals}
        if len(urls) < len(pairs):  # not quoted, in case it holds a key
            raise InputError("Give each --endpoint a name of its own, as in --endpoint vllm=http://localhost:8000/v1.")
        return Engine(memory_budget=self.memory_budget, trust_remote_code=self.trust_remote_code, endpoints=urls)


@dataclass
class PromptOptions:
    """The flags that say how messages are turned into a prompt."""

    system: SystemOption = None
    template: Annotated[
        str | None, Option(help="A chat template in place of the model's own: a preset's name, a Jinja file or Jinja.")
    ] = None
    tokenizer: TokenizerOption = None

    def fields(self) -> dict[str, str | None]:
        template = self.template
        if template and "{" not in template and (os.path.isfile(template) or template.endswith((".jinja", ".j2"))):  # noqa: PTH113
            template = read_text(Path(template))
            if "{" not in template:
                raise InputError(f"{self.template} holds no Jinja. A chat template loops over `messages`.")
        return {"system": self.system, "template": template, "tokenizer": self.tokenizer}


@dataclass
class SamplingOptions:
    """The flags that say how a reply is written."""

    sampling: Annotated[str | None, Option(metavar="PRESET", help="Start from a sampling preset, such as greedy.")] = (
        None
    )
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

    def settings(self, engine: "Engine") -> "Settings":
        from tokenpace.engine.core.settings import Settings, parse_token_sequence

        given = {name: value for name, value in vars(self).items() if name in Settings.model_fields}
        given |= {
            "stop_tokens": [parse_token_sequence(text) for text in self.stop_token] if self.stop_token else None,
            "json_schema": read_text(self.json_schema) if self.json_schema else None,
            "ignore_eos": self.ignore_eos or None,
            "kv_cache": False if self.no_kv_cache else None,
        }
        base = engine.presets.load().settings(self.sampling) if self.sampling else Settings()
        return base.replace(**{name: value for name, value in given.items() if value is not None})


def read_template(text: str) -> str:
    """Returns a prompt template, given either as itself or as the name of a file."""
    names_a_file = "{{" not in text and (os.path.isfile(text) or re.fullmatch(r"\S+\.\w{1,6}", text))  # noqa: PTH113
    return read_saved_text(Path(text)) if names_a_file else text


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Turns each dataclass parameter into its flags, since Typer knows only flat signatures."""
    groups: dict[str, Any] = {}
    flat: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            flat += inspect.signature(groups[name]).parameters.values()
        else:
            flat.append(parameter)
    flat = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat]

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        built = {
            name: group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
            for name, group in groups.items()
        }
        command(**built, **values)

    vars(wrapper)["__signature__"] = inspect.Signature(flat)
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return wrapper
