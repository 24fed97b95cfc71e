"""The terms on which a visitor of a public server has studies."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

from tokenpace.engine.hosting.limits import Caller
from tokenpace.engine.hosting.policy import VisitorPolicy
from tokenpace.engine.studies.attempt import Attempt
from tokenpace.engine.studies.kind import StudyKind
from tokenpace.engine.studies.scope import Scope

_NOT_MEASUREMENTS = ("compare", "batch")


class VisitorScope(Scope):
    def __init__(self, policy: VisitorPolicy, caller: Caller) -> None:
        super().__init__(caller.owner, policy.served.names)
        self._policy, self._caller = policy, caller

    def allowed(self, request: BaseModel, again: bool = False) -> BaseModel:
        if again:  # the operator may since have withdrawn its target, or lowered a limit
            request = _owned(self.redactor.redact(request), None)
        return _owned(self._policy.study(request), self.owner)

    def admitted(self, kind: StudyKind[Any, Any], start: Callable[[], Attempt]) -> Attempt:
        def started() -> tuple[Attempt, Callable[[], bool]]:
            attempt = start()
            return attempt, lambda: attempt.status.ended

        measurement = kind.name not in _NOT_MEASUREMENTS
        attempt = self._policy.admission.admit(self._caller.client, started, measurement=measurement, owner=self.owner)
        self._policy.retention.note_study(self._caller, attempt.status.id)
        return attempt


def _owned(request: BaseModel, owner: str | None) -> BaseModel:
    """The request, and the requests in it, with this owner."""
    changes: dict[str, Any] = {"owner": owner} if "owner" in type(request).model_fields else {}
    if inner := getattr(request, "requests", None):
        changes["requests"] = tuple(_owned(each, owner).model_copy(update={"reuse_key": None}) for each in inner)
    return request.model_copy(update=changes)
