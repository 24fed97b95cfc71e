"""A visitor's view of the history. They see all visitors' figures and votes, but only their own texts."""

import builtins
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tokenpace.engine.core.run import Run
from tokenpace.engine.history.filters import Choices
from tokenpace.engine.history.history import History
from tokenpace.engine.history.overview import Overview
from tokenpace.engine.history.timeline import Timeline
from tokenpace.engine.history.transfer import save_runs
from tokenpace.engine.history.votes import Vote, Votes
from tokenpace.engine.hosting.limits import Admission, Caller
from tokenpace.engine.hosting.redaction import PathRedactor

_OWN_SETTINGS = " (own settings)"


class SharedFigures:
    """The figures of all visitors' runs. The operator's own runs are left out."""

    def __init__(self, history: History, names: PathRedactor, admission: Admission, caller: Caller) -> None:
        self._history, self._names = history, names
        self._admission, self._client = admission, caller.client
        self._scope: dict[str, Any] = {"of_visitors": True}

    def overview(self, by: Sequence[str], **filters: Any) -> Overview:
        self._admission.history_rate.charge(self._client)
        with self._names.redacting_errors():
            return self._names.redact(self._history.overview(by, **self._scoped(filters)))

    def timeline(self, by: Sequence[str], **filters: Any) -> Timeline:
        self._admission.history_rate.charge(self._client)
        with self._names.redacting_errors():
            return self._names.redact(self._history.timeline(by, **self._scoped(filters)))

    def count(self, **filters: Any) -> int:
        with self._names.redacting_errors():
            return self._history.count(**self._scoped(filters))

    def choices(self) -> Choices:
        with self._names.redacting_errors():
            return self._names.redact(self._history.choices(**self._scope))

    def _scoped(self, filters: dict[str, Any]) -> dict[str, Any]:
        targets = [self._names.real(target) for target in filters.get("targets", ())]
        return filters | {"target": None, "targets": targets} | self._scope


class OwnRuns(SharedFigures):
    """One visitor's runs, with their texts."""

    def __init__(self, history: History, names: PathRedactor, admission: Admission, caller: Caller) -> None:
        super().__init__(history, names, admission, caller)
        self._scope = {"owner": caller.owner}

    def find(self, ids: Iterable[str]) -> dict[str, Run]:
        with self._names.redacting_errors():
            found = self._history.find(ids).values()
        return {run.id: self._names.redact(run) for run in found if run.owner == self._scope["owner"]}

    def ids(self, **filters: Any) -> list[str]:
        with self._names.redacting_errors():
            return self._history.ids(**self._scoped(filters))

    def page(self, offset: int, limit: int, /, **filters: Any) -> list[str]:
        with self._names.redacting_errors():
            return self._history.page(offset, limit, **self._scoped(filters))

    def export(self, file: Path, **filters: Any) -> int:
        self._admission.rate.charge(self._client)
        with self._names.redacting_errors():
            return save_runs(file, map(self._names.redact, self._history.each(self.ids(**filters))))

    def delete(self, ids: Iterable[str]) -> int:
        with self._names.redacting_errors():
            return self._history.delete(set(ids) & set(self.ids()))


class SharedVotes:
    """All visitors' votes. A contender's settings can hold a visitor's text, so its name says only that it had some."""

    def __init__(self, votes: Votes, names: PathRedactor, targets: Sequence[str]) -> None:
        self._votes, self._names, self._targets = votes, names, targets

    def add(self, vote: Vote) -> None:
        with self._names.redacting_errors():
            if plain := self._plain(self._names.redact(vote)):
                self._votes.add(plain)

    def list(self) -> builtins.list[Vote]:
        with self._names.redacting_errors():
            return [plain for vote in self._votes.list() if (plain := self._plain(vote))]

    def _plain(self, vote: Vote) -> Vote | None:
        """Returns the vote without its contenders' settings, or None if one of them is not served."""
        names = [
            next((t if c == t else t + _OWN_SETTINGS for t in self._targets if f"{c} (".startswith(f"{t} (")), None)
            for c in vote.contenders
        ]
        return vote.model_copy(update={"contenders": tuple(names)}) if all(names) else None
