"""Stores the votes from blind comparisons."""

import builtins
import json
import uuid
from datetime import UTC, datetime
from typing import Literal, Self

import sqlalchemy as sa
from pydantic import model_validator

from tokenpace.engine.core.validation import Validated
from tokenpace.engine.history.database import Database
from tokenpace.engine.history.parts import undecoded
from tokenpace.engine.history.schema import votes


class Vote(Validated):
    contenders: tuple[str, ...]
    """The targets that were compared, in the order in which they were shown."""
    verdict: Literal["win", "tie", "all bad"]
    winner: int | None = None
    run_ids: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.contenders) < 2:
            raise ValueError("A vote needs at least two contenders")
        if self.winner not in (range(len(self.contenders)) if self.verdict == "win" else [None]):
            raise ValueError("A win names its winner's position among the contenders; other verdicts name none")
        return self


class Votes:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, vote: Vote) -> None:
        row = {"id": uuid.uuid4().hex, "created_at": datetime.now(UTC), "content": vote.model_dump(mode="json")}
        self._database.write(votes.insert().values(row))

    def list(self) -> builtins.list[Vote]:
        query, found = sa.select(votes.c.id, undecoded(votes.c.content)).order_by(votes.c.created_at), []
        for vote_id, content in self._database.read(query):
            with self._database.damage.skipped("vote", vote_id):
                found.append(Vote(**json.loads(content)))
        return found
