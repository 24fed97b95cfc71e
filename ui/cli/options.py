"""Flags that several commands share."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.files import read_text

if TYPE_CHECKING:
    from tokenpace.engine.core.settings import Settings
    from tokenpace.engine.engine import Engine

AsJson = Annotated[bool, Option("--json", help="Print one JSON value and nothing else.")]
RawOption = Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")]
ImageOption = Annotated[
    list[Path] | None, Option("--image", metavar="FILE", help="A picture, for a vision model. Repeatable.")
]
TargetOption = Annotated[
    str, Option("--model", "-m", metavar="TARGET", help="MODEL[@DEVICE[/PRECISION]], or MODEL@ENDPOINT.")
]
TokenizerOption = Annotated[
    str | None, Option(metavar="MODEL", help="Take the tokenizer from this model, for an export that has none.")
]
EndpointOption = Annotated[
    list[str] | None,
    Option(metavar="NAME=URL", help="Name an OpenAI-compatible server, for targets MODEL@NAME. Repeatable."),
]


@dataclass
class EngineOptions:
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Let a model run Python code of its own.")
    ] = False
    memory_budget: Annotated[
        str | None, Option(metavar="SIZE", help="Memory that loaded models share, such as 8GB. Default: 80%.")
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
    system: Annotated[str | None, Option(help="The system prompt.")] = None
    template: Annotated[str | None, Option(help="A chat template: a preset's name, a Jinja file or Jinja.")] = None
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
    sampling: Annotated[str | None, Option(metavar="PRESET", help="Start from a sampling preset.")] = None
    max_tokens: Annotated[int | None, Option(help="The longest reply. Default: 512, or 64 in a batch.")] = None
    temperature: Annotated[float | None, Option(help="0 is greedy. Default: the model's own.")] = None
    top_k: Annotated[int | None, Option(help="Keep the k likeliest tokens; 0 is off.")] = None
    top_p: Annotated[float | None, Option(help="Keep the likeliest tokens that add up to p; 0 is off.")] = None
    min_p: Annotated[float | None, Option(help="Drop tokens under this share of the likeliest; 0 is off.")] = None
    repetition_penalty: Annotated[float | None, Option(help="Above 1 discourages tokens already seen.")] = None
    seed: Annotated[int | None, Option(help="Makes sampling repeatable. Default: random.")] = None
    stop: Annotated[list[str] | None, Option(help="End the reply before this text. Repeatable.")] = None
    stop_token: Annotated[
        list[str] | None, Option(metavar="ID", help="End before this token, or a sequence such as 13,13. Repeatable.")
    ] = None
    eos_token: Annotated[int | None, Option(metavar="ID", help="Use this end token instead of the model's.")] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Write on past the end token, to --max-tokens.")] = False
    no_kv_cache: Annotated[bool, Option("--no-kv-cache", help="Recompute every step, to see what the cache buys.")] = (
        False
    )

    speculate: Annotated[
        bool | None, Option("--speculate/--no-speculate", help="Speculative decoding. Default: on for a lone reply.")
    ] = None
    draft: Annotated[
        str | None,
        Option(metavar="TARGET", help="A smaller model with the same tokenizer that proposes tokens ahead."),
    ] = None
    json_schema: Annotated[
        Path | None, Option(metavar="FILE", help="Write only JSON that is valid under this schema.")
    ] = None
    think: Annotated[
        bool | None,
        Option("--think/--no-think", help="Think before answering. Default: the model's own way."),
    ] = None
    reasoning_effort: Annotated[
        str | None, Option(metavar="LEVEL", help="low, medium or high, for a model that has such levels.")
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


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Turns each dataclass parameter into its flags, since Typer knows only flat signatures."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: p.annotation for name, p in parameters.items() if dataclasses.is_dataclass(p.annotation)
    }
    flat = [p.replace(kind=p.KEYWORD_ONLY) for name, p in parameters.items() if name not in groups] + [
        inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
        for group in groups.values()
        for field in dataclasses.fields(group)
    ]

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
