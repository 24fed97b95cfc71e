"""A method is one way to do a task: it says how an input becomes a request, and how a reply becomes an answer."""

import hashlib
import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal

from pydantic import Field

from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.core.request import Message, Request, TargetText
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.tools import Tool
from tokenpace.engine.core.validation import Text, Validated
from tokenpace.engine.datasets.templates import PromptTemplate
from tokenpace.engine.tasks.confidence import Calibration

MAX_SHOTS = 64
MethodName = Literal["prompt", "examples", "nearest", "words", "encoder", "lora"]
_LABELS = {
    "prompt": "the prompt alone",
    "examples": "{shots} fixed examples",
    "nearest": "the {shots} nearest examples",
    "words": "a classifier on word features",
    "encoder": "a classifier on a sentence encoder",
    "lora": "a LoRA adapter",
}
_compiled = lru_cache(maxsize=32)(PromptTemplate)


class Example(Validated):
    text: Text
    answer: Text


class Method(Validated):
    """Everything that decides a task's answers, except the weights that lie beside it in the task's folder."""

    name: MethodName = "prompt"
    model: TargetText | None = None
    """The language model's target (for a LoRA, its base), or the sentence encoder."""
    revision: Text | None = None
    """The model's revision when the method was scored."""
    prompt: Text | None = None
    """A prompt template. The input fills its one column. If it has several, the input is the filled template."""
    system: Text | None = None
    template: Text | None = None
    tokenizer: Text | None = None
    raw: bool = False
    settings: Settings = Field(default_factory=Settings)
    tools: tuple[Tool, ...] = ()
    labels: tuple[Text, ...] = ()
    """The task's labels, if it has any. A local model's replies are constrained to them."""
    examples: tuple[Example, ...] = Field(default=(), repr=False)
    shots: int = Field(default=0, ge=0, le=MAX_SHOTS)
    """How many of the examples the model is shown."""
    weights: str | None = Field(default=None, pattern="^[0-9a-f]{32}$")
    """A hash of the classifier's or the adapter's file."""
    seen: tuple[str, ...] = Field(default=(), repr=False)
    """The `duplicate_key` of each training input. An evaluation must not score these inputs."""
    calibration: Calibration | None = None
    threshold: float | None = Field(default=None, ge=0, le=1)
    """Below this confidence the task passes the input to `fallback`, or abstains if there is none."""
    fallback: "Method | None" = None

    @property
    def digest(self) -> str:
        """A hash that changes whenever the answers may."""
        return hashlib.sha256(self.model_dump_json(exclude_defaults=True).encode()).hexdigest()[:32]

    @property
    def label(self) -> str:
        """The method in plain words, such as "the 4 nearest examples"."""
        label = _LABELS[self.name].format(shots=self.shots)
        if self.threshold is None:
            return label
        return f"{label}, then {short_name(str(self.fallback.model))}" if self.fallback else f"{label} that may abstain"

    @property
    def is_classifier(self) -> bool:
        return self.name in ("words", "encoder")

    @property
    def is_remote(self) -> bool:
        return self.model is not None and Target.parse(self.model).remote

    @property
    def columns(self) -> list[str]:
        """The columns that the prompt template names."""
        return _compiled(self.prompt).variables if self.prompt else []

    def likely_replies(self) -> tuple[str, ...]:
        """Returns the different answers among the first examples, for speculative decoding to copy from."""
        return tuple(dict.fromkeys(self.reply_for(example.answer) for example in self.examples[:256]))

    def request(self, text: str, examples: Sequence[Example] = (), **fields: Any) -> Request:
        """Returns the request that asks the language model about `text`, after these examples."""
        settings = self.settings
        if self.labels and not self.is_remote:  # hosted services take only objects as a schema's root
            settings = settings.replace(json_schema={"type": "string", "enum": self.labels})
        turns = [(self._filled(example.text), self.reply_for(example.answer)) for example in examples]
        own = {"target": self.model, "settings": settings} | self.model_dump(include={"tokenizer", "raw"})
        if self.raw:
            shown = "".join(f"{question} {answer}\n\n" for question, answer in turns)
            return Request(prompt=shown + self._filled(text), **own | fields)
        messages = []
        for question, answer in turns:
            messages += [Message(role="user", content=question), Message(role="assistant", content=answer)]
        messages.append(Message(role="user", content=self._filled(text), images=fields.pop("images", ())))
        return Request(messages=messages, system=self.system, template=self.template, tools=self.tools, **own | fields)

    def reply_for(self, answer: str) -> str:
        """Returns what the model writes to give this answer. A label is a JSON string, so a schema can enforce it."""
        return json.dumps(answer, ensure_ascii=False) if self.labels and not self.is_remote else answer

    def answer_in(self, reply: str) -> str:
        """Returns the label that a reply gives, or the reply itself if it gives none."""
        spellings = {self.reply_for(label).casefold(): label for label in self.labels}
        return spellings.get(reply.strip().casefold()) or spellings.get(reply.strip("\"'`*. \n").casefold(), reply)

    def _filled(self, text: str) -> str:
        return _compiled(self.prompt).render({self.columns[0]: text}) if len(self.columns) == 1 else text


BARE_PROMPT = Method()
"""The method of any target that is not a task."""
