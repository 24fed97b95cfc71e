"""What a batch is asked to do."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from tokenpace.engine.core.request import TargetText
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.target import DEFAULT_MODEL, Target
from tokenpace.engine.core.tools import Tool
from tokenpace.engine.core.validation import Text, Validated
from tokenpace.engine.datasets.formats import InputFormat
from tokenpace.engine.datasets.items import Prompts
from tokenpace.engine.datasets.messages import to_tools
from tokenpace.engine.tasks.method import Method

DEFAULT_BATCH_TOKENS = 64
"""The default length of a sample from no prompt, and of a visitor's replies."""
DEFAULT_BATCH_SIZE = 8
MAX_BATCH_SIZE = 256
UNCONDITIONAL_SAMPLES = 10


class Batch(Validated):
    """Prompts from a list or a file. With neither, the model samples from its start token."""

    target: TargetText = DEFAULT_MODEL
    prompts: Prompts | None = None
    """Each prompt is a text or a row, as a line of JSONL would hold. A bad one stops no other."""
    file: Path | None = None
    format: InputFormat | None = None
    column: Text | None = None
    output: Path | None = None
    resume: bool = False
    overwrite: bool = False
    batch_size: int = Field(default=DEFAULT_BATCH_SIZE, ge=1, le=MAX_BATCH_SIZE)
    concurrency: tuple[Annotated[int, Field(ge=1, le=MAX_BATCH_SIZE)], ...] = Field(default=(), max_length=20)
    """Requests under way at once on a remote target; by default, the batch size. Several share out the prompts."""
    samples: int | None = Field(default=None, ge=1, le=10_000_000)
    chat: bool | Literal["auto"] = "auto"
    """Whether plain prompts get the chat template. By default they do, if the model has one."""
    raw: bool = False
    """Continues the prompts as raw text."""
    prompt_template: Annotated[Text, Field(max_length=1_000_000)] | None = None
    """A template over each row's columns, as an evaluation takes, such as `Label this: {{text}}`."""
    tools: Annotated[tuple[Tool, ...], BeforeValidator(to_tools)] = ()
    system: Text | None = None
    template: Text | None = None
    tokenizer: Text | None = None
    settings: Settings = Field(default_factory=Settings)
    brief: bool = False
    """Writes a CSV as a workbook is written: the input's own columns, then the reply, and no details of the run."""

    @field_validator("concurrency", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        if isinstance(value, str):
            return value.replace(",", " ").split()
        return () if value is None else (value,) if isinstance(value, int) else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.file is not None and self.prompts is not None:
            raise ValueError("Give either a file or prompts")
        if self.resume and self.overwrite:
            raise ValueError("Choose either to resume or to overwrite")
        if self.resume and self.output is None:
            raise ValueError("Name the output file to resume")
        if self.chat is True and self.raw:
            raise ValueError("Choose either raw text or chat")
        if self.brief and not (self.output and self.output.suffix.lower() in (".csv", ".xlsx")):
            raise ValueError("Brief results are a table: end the output's name in .csv or .xlsx")
        if (self.format and self.file is None) or (self.column and self.unconditional):
            raise ValueError("A format or a column needs a file. Give one, or leave that out")
        if self.prompt_template and (self.column or self.unconditional):
            raise ValueError("A prompt template needs rows, and names its own columns. Give a file, and no column")
        if self.chat is True and self.unconditional:
            raise ValueError("Chat needs prompts. Give some, or leave chat out to sample from no prompt")
        if (self.system or self.template) and (self.raw or not self.chat or self.unconditional):
            raise ValueError("A system prompt or a template needs chat: without it, prompts are continued as raw text")
        if self.concurrency and not Target.parse(self.target).remote:
            raise ValueError("Concurrency is for remote targets. On this machine, set the batch size")
        if len(set(self.concurrency)) < len(self.concurrency):
            raise ValueError("Give each concurrency once")
        return self

    def with_prompt_of(self, method: Method) -> Self:
        """Takes over a task's prompt that is filled from several columns, unless the batch says how to ask."""
        is_needed = len(method.columns) > 1 and self.file and not (self.prompt_template or self.column)
        return self.model_copy(update={"prompt_template": method.prompt}) if is_needed else self

    @property
    def unconditional(self) -> bool:
        return self.file is None and self.prompts is None

    @property
    def samples_per_prompt(self) -> int:
        return self.samples or (UNCONDITIONAL_SAMPLES if self.unconditional else 1)
