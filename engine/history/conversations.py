"""Conversations, saved so that they can be reopened."""

import builtins
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

import sqlalchemy as sa
from pydantic import BaseModel, Field

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.target import DEFAULT_MODEL
from tokenpace.engine.history.database import Database, to_stored_time
from tokenpace.engine.history.schema import conversations

TITLE_LENGTH = 60


class ChatMessage(BaseModel):
    role: Literal["user", "assistant"]
    content: str
    run_id: str | None = None


class ChatSetup(BaseModel):
    """The choices that a conversation was last sent with."""

    target: str = DEFAULT_MODEL
    system: str | None = None
    raw: bool = False
    template: str | None = None
    tokenizer: str | None = None
    settings: Settings = Field(default_factory=Settings)

    def request(self, messages: list[ChatMessage]) -> Request:
        return Request(
            target=self.target,
            messages=[Message(role=message.role, content=message.content) for message in messages],
            raw=self.raw,
            system=None if self.raw else self.system,
            template=None if self.raw else self.template,
            tokenizer=self.tokenizer,
            settings=self.settings,
        )


class Conversation(BaseModel):
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    setup: ChatSetup = Field(default_factory=ChatSetup)
    messages: list[ChatMessage] = []

    @property
    def title(self) -> str:
        words = self.messages[0].content[: 10 * TITLE_LENGTH].replace("\0", "").split() if self.messages else []
        title = " ".join(words) or "No prompt"
        return title if len(title) <= TITLE_LENGTH else title[: TITLE_LENGTH - 1] + "…"


@dataclass(frozen=True)
class ConversationTitle:
    id: str
    title: str
    updated_at: datetime


class Conversations:
    def __init__(self, database: Database, owner: str | None = None) -> None:
        self._database = database
        self._own = {} if owner is None else {"owner": owner}

    def of(self, owner: str) -> "Conversations":
        """Only that visitor's."""
        return Conversations(self._database, owner)

    def save(self, conversation: Conversation, over: Sequence[ChatMessage] | None = None) -> Conversation:
        """If what is stored is no longer `over`, another tab has gone on with it, and this is saved as a copy."""
        row = {
            "updated_at": to_stored_time(datetime.now(UTC)),
            "title": conversation.title,
            "content": conversation.model_dump(mode="json", exclude={"id"}),
        }
        with self._database.transaction(exclusive=True) as connection:
            stored = connection.scalar(sa.select(conversations.c.content).filter_by(id=conversation.id, **self._own))
            if stored and over is not None and Conversation(**stored).messages != over:
                conversation = conversation.model_copy(update={"id": uuid.uuid4().hex})
            if not connection.execute(conversations.update().filter_by(id=conversation.id, **self._own), row).rowcount:
                connection.execute(conversations.insert(), {"id": conversation.id, **row, **self._own})
        return conversation

    def open(self, conversation_id: str) -> Conversation:
        with self._database.transaction() as connection:
            content = connection.scalar(sa.select(conversations.c.content).filter_by(id=conversation_id, **self._own))
        if content is None:
            raise InputError("That conversation no longer exists. Choose another, or start a new one.")
        return Conversation(id=conversation_id, **content)

    def list(self) -> builtins.list[ConversationTitle]:
        table = conversations.c
        query = (
            sa.select(table.id, table.title, table.updated_at).filter_by(**self._own).order_by(table.updated_at.desc())
        )
        with self._database.transaction() as connection:
            rows = connection.execute(query).all()
        return [ConversationTitle(row.id, row.title, row.updated_at.replace(tzinfo=UTC)) for row in rows]

    def delete(self, conversation_id: str) -> None:
        with self._database.transaction() as connection:
            connection.execute(conversations.delete().filter_by(id=conversation_id, **self._own))
