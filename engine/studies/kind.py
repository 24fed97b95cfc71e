"""What a kind of study registers, what its work is given, and how its request and result are stored."""

import functools
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, TypeAdapter

from tokenpace.engine.core.errors import InputError, StorageError
from tokenpace.engine.core.notices import WITH_CODES
from tokenpace.engine.core.stream import Job
from tokenpace.engine.grid.cache import Cache
from tokenpace.engine.grid.gateway import Gateway
from tokenpace.engine.history.history import History
from tokenpace.engine.history.redactor import Redactor
from tokenpace.engine.history.storage import log_without_message
from tokenpace.engine.history.studies import DAMAGED
from tokenpace.engine.history.study_items import StudyItems

log = logging.getLogger(__name__)

Asked = TypeVar("Asked", bound=BaseModel)
Result = TypeVar("Result")
Publish = Callable[[Result], None]
Work = Callable[[], object]
_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


@dataclass(frozen=True)
class StudyContext(Generic[Result]):
    """What a study's work is given."""

    gateway: Gateway
    history: History
    job: Job
    folder: Path
    """The folder for the study's own files. It may not exist yet, and is deleted with the study."""
    publish: Publish[Result]
    """Shows the result so far to everyone who watches. Each result must be a new object."""
    earlier: Result | None
    """The result from before a resume, or None for a new study."""
    items: StudyItems
    redactor: Redactor
    """Removes the server's paths from what goes into a file that the study's owner can download."""

    @property
    def cache(self) -> Cache:
        return Cache(self.gateway.home, self.items, resumed=self.earlier is not None)


@dataclass(frozen=True)
class StudyKind(Generic[Asked, Result]):
    """One kind of study: the types of its request and result, and the function that prepares its work."""

    name: str
    request: type[Asked]
    result: type[Result]
    """The result can be anything that pydantic can write as JSON and read back."""
    activity: str
    """The name that waiting users see, such as "a benchmark" in "Waiting for a benchmark to end"."""
    title: Callable[[Asked], str]
    """A visitor sees the title as it is, so it must name targets with `short_name`."""
    outcome: Callable[[Result], str]
    prepare: Callable[[Asked, StudyContext[Result]], Work]
    """Refuses a bad request on the caller's thread, and returns the work, which raises Cancelled if it is cut short."""
    timed: bool = False
    """Whether the study measures time. Such studies run one at a time, and save results only between timed steps."""
    shown: Callable[[Result], Result] = lambda result: result
    """Returns the result without the parts that are still hidden, such as the names in a blind round."""
    recover: Callable[[Asked, Result, StudyItems], Result] | None = None
    """Corrects the saved result of a study whose process was killed."""

    def summary(self, result: Result) -> str:
        """Returns the few words that a list of studies shows for a result."""
        return self.outcome(self.shown(result))


def encode_form(form: dict[str, Any] | None) -> str | None:
    try:
        return None if form is None else json.dumps(form)
    except (TypeError, ValueError) as error:
        raise InputError(f"A study's form must be JSON: {error}.") from error


def encode_result(kind: type, result: object) -> str | None:
    return None if result is None else json.dumps(_adapter(kind).dump_python(result, mode="json", context=WITH_CODES))


def encode_request(request: BaseModel) -> str | None:
    """Returns the request with absolute paths, or None if it holds what JSON cannot, such as a function."""
    whole = request.model_copy(update={name: value.absolute() for name, value in request if isinstance(value, Path)})
    try:
        return json.dumps(whole.model_dump(mode="json", exclude_unset=True))
    except ValueError:
        log.info("A %s cannot be stored", type(request).__name__, exc_info=True)
        return None


def decode(kind: type, text: str | None) -> Any:
    try:
        return None if text is None else _adapter(kind).validate_python(json.loads(text))
    except ValueError as error:
        log_without_message(log, "A stored study cannot be read", error)
        raise StorageError(DAMAGED) from None
