"""What a batch asks for, the record that it writes for each result, and its totals."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from tokenpace.engine.analysis.verdict import INCOMPLETE, SUCCESS
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.request import TargetText
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.target import DEFAULT_MODEL, Target
from tokenpace.engine.core.tools import Tool
from tokenpace.engine.core.validation import Text, Validated
from tokenpace.engine.datasets.items import Prompts
from tokenpace.engine.datasets.messages import to_tools
from tokenpace.engine.datasets.reader import InputFormat
from tokenpace.engine.tasks.method import Method

DEFAULT_BATCH_TOKENS = 64
"""The default length of a sample from no prompt, and of a visitor's replies."""
DEFAULT_BATCH_SIZE = 8
MAX_BATCH_SIZE = 256
UNCONDITIONAL_SAMPLES = 10
OWN_FIELDS = ("index", "line", "context", "text", "length", "finished", "message", "duration_seconds", "seed", "job")
ROW_FIELDS = ("row_id", "expected", "turns")
FIELDS = (*OWN_FIELDS, *(name for name in Run.model_fields if name not in (*OWN_FIELDS, "images")), *ROW_FIELDS)


class Batch(Validated):
    """Asks one target about prompts from a list or a file. With neither, the model samples from its start token."""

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
    """Concurrent requests to a remote target; by default, the batch size. Several values each get part of the input."""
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
    """Whether a CSV has only the input's columns and the reply, like a workbook, with no details of the run."""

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
        """Uses a saved task's prompt template if it needs several columns, unless a template or a column is set."""
        is_needed = len(method.columns) > 1 and self.file and not (self.prompt_template or self.column)
        return self.model_copy(update={"prompt_template": method.prompt}) if is_needed else self

    @property
    def unconditional(self) -> bool:
        return self.file is None and self.prompts is None

    @property
    def samples_per_prompt(self) -> int:
        return self.samples or (UNCONDITIONAL_SAMPLES if self.unconditional else 1)


@dataclass(frozen=True)
class BatchRecord:
    """One result of a batch. `run` is None if the row was refused, and `problem` then says why."""

    index: int
    line: int | None
    context: str
    seed: int
    job: str
    """A fingerprint of the target and settings, so that a resumed batch cannot mix two."""
    run: Run | None
    problem: str | None = None
    row_id: Any = None
    expected: Any = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The input row's own columns, apart from its messages."""
    earlier: tuple[tuple[str, Run], ...] = ()
    """The prompt and the run of each earlier turn, if the row has several."""

    @property
    def text(self) -> str:
        return self.run.text if self.run else ""

    @property
    def length(self) -> int:
        return sum(run.completion_tokens for _, run in self._exchanges)

    @property
    def confidence(self) -> float | None:
        return self.run.confidence if self.run else None

    @property
    def finished(self) -> bool:
        return self.run is not None and self.run.finish_reason in ("eos", "stop")

    @property
    def failed(self) -> bool:
        return self.run is None or self.run.finish_reason == "error"

    @property
    def duration_seconds(self) -> float | None:
        return self.run.total_s if self.run else None

    @property
    def message(self) -> str | None:
        if self.run is None:
            return f"Line {self.line}: {self.problem}" if self.line else self.problem
        warnings = (warning for _, run in self._exchanges for warning in run.warnings)
        return " ".join(dict.fromkeys(filter(None, [self.run.error, *warnings]))) or None

    @property
    def turns(self) -> list[dict[str, str]] | None:
        turns = [{"prompt": asked, "text": run.text, "id": run.id} for asked, run in self._exchanges]
        return turns if self.earlier else None

    @property
    def _exchanges(self) -> list[tuple[str, Run]]:
        return [*self.earlier, *([(self.context, self.run)] if self.run else [])]

    def to_dict(self) -> dict[str, Any]:
        refused: dict[str, Any] = {
            "finish_reason": "error",
            "error": self.problem,
            "completion_tokens": 0,
            "token_ids": [],
        }
        of_run = self.run.model_dump(mode="json") if self.run else refused
        own = {name: getattr(self, name) for name in (*OWN_FIELDS, *ROW_FIELDS)}
        return {name: own.get(name, of_run.get(name)) for name in FIELDS} | {"columns": dict(self.columns)}


@dataclass(frozen=True)
class ConcurrencyPoint:
    """A remote target's throughput and latency with this many concurrent requests."""

    concurrency: int
    requests: int
    failed: int
    tokens_per_second: float | None
    latency_s: float | None
    """The median time from sending a request, waits included, to its last text."""
    ttft_s: float | None


@dataclass
class BatchResult:
    """How far a batch has come. Its counts cover the whole output, and its times only the last start or resume."""

    total: int
    output: Path | None
    seed: int
    done: int = 0
    resumed: int = 0
    """How many results were kept from before a resume."""
    failed: int = 0
    completion_tokens: int = 0
    duration_seconds: float = 0.0
    """The time spent writing `timed_tokens`, without loading and waiting."""
    tokens_per_second: float | None = None
    cancelled: bool = False
    warnings: list[Notice] = field(default_factory=list)
    records: list[BatchRecord] = field(default_factory=list)
    """The results themselves, if there is no output file."""
    by_concurrency: list[ConcurrencyPoint] = field(default_factory=list)
    timed_tokens: int = 0

    @property
    def exit_status(self) -> int:
        return INCOMPLETE if self.failed or self.done < self.total else SUCCESS
