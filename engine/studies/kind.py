"""What a kind of study registers, and what its work is given."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import BaseModel

from tokenpace.engine.core.stream import Job
from tokenpace.engine.grid.cache import Cache
from tokenpace.engine.grid.gateway import Gateway
from tokenpace.engine.history.history import History
from tokenpace.engine.history.redactor import Redactor
from tokenpace.engine.history.study_items import ItemWriter, StudyItems

Asked = TypeVar("Asked", bound=BaseModel)
Result = TypeVar("Result")
Publish = Callable[[Result], None]
Work = Callable[[], object]


@dataclass(frozen=True)
class StudyContext(Generic[Result]):
    """What a study's work is given."""

    gateway: Gateway
    history: History
    job: Job
    folder: Path
    """The folder for the study's own files, which is deleted with it. Whoever needs it makes it."""
    publish: Publish[Result]
    """Shows the result so far to everyone who watches."""
    earlier: Result | None
    """The result that a resumed study had."""
    items: ItemWriter
    stored_items: StudyItems
    redactor: Redactor
    """Removes the server's paths from what goes into a file that the study's owner can download."""

    @property
    def owner(self) -> str | None:
        return self.gateway.owner

    @property
    def home(self) -> Path:
        return self.gateway.home

    @property
    def cache(self) -> Cache:
        return Cache(self.home, self.items, resumed=self.earlier is not None)


@dataclass(frozen=True)
class StudyKind(Generic[Asked, Result]):
    """One kind of study: the types of its request and result, and the function that prepares its work."""

    name: str
    request: type[Asked]
    result: type[Result]
    """The result can be anything that pydantic can write as JSON and read back."""
    activity: str
    """What others are told that they wait for, such as "a benchmark"."""
    title: Callable[[Asked], str]
    """A visitor sees the title as it is, so it must name targets with `short_name`."""
    outcome: Callable[[Result], str]
    prepare: Callable[[Asked, StudyContext[Result]], Work]
    """Refuses a bad request on the caller's thread, and returns the work, which raises Cancelled if it is cut short."""
    timed: bool = False
    """Two timed studies never run at once, and one is saved only when it publishes, between its timed steps."""
    shown: Callable[[Result], Result] = lambda result: result
    """Returns the result without what not even its owner may see yet."""
    recover: Callable[[Asked, Result, ItemWriter, StudyItems], Result] | None = None
    """Corrects the saved result of a study whose process was killed."""
