"""A scope says who owns some studies, what that owner may ask for, and what they may see."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from tokenpace.engine.history.redactor import Redactor
from tokenpace.engine.studies.attempt import Attempt
from tokenpace.engine.studies.kind import StudyKind


class Scope:
    """The operator's scope, which allows anything. A public server has a subclass of it for each visitor."""

    def __init__(self, owner: str | None = None, redactor: Redactor | None = None) -> None:
        self.owner, self.redactor = owner, redactor or Redactor()

    def allowed(self, request: BaseModel, again: bool = False) -> BaseModel:
        """Returns the request that will really run. `again` marks a stored request that is being resumed."""
        return request

    def admitted(self, kind: StudyKind[Any, Any], start: Callable[[], Attempt]) -> Attempt:
        """Calls `start`, if there is room for more work."""
        return start()
