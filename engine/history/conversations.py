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
MAX_NAME_LENGTH = 200
MAX_SEARCH_WORDS = 20
_GONE = "That chat no longer exists. Choose another, or start a new one."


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
    name: str | None = None
    """Given by `Conversations.rename`."""
    branch_of: str | None = None
    """The id of the conversation that it left."""

    @property
    def title(self) -> str:
        return self.name or self.opening

    @property
    def opening(self) -> str:
        words = self.messages[0].content[: 10 * TITLE_LENGTH].replace("\0", "").split() if self.messages else []
        title = " ".join(words) or "No prompt"
        return title if len(title) <= TITLE_LENGTH else title[: TITLE_LENGTH - 1] + "…"


@dataclass(frozen=True)
class ConversationTitle:
    id: str
    title: str
    updated_at: datetime
    is_branch: bool = False


class Conversations:
    def __init__(self, database: Database, owner: str | None = None) -> None:
        self._database = database
        self._own = {} if owner is None else {"owner": owner}

    def of(self, owner: str) -> "Conversations":
        """Only that visitor's."""
        return Conversations(self._database, owner)

    def save(self, conversation: Conversation, over: Sequence[ChatMessage] | None = None) -> Conversation:
        """If what is stored is no longer `over`, another tab has gone on with it, and this is saved as a branch."""
        now = to_stored_time(datetime.now(UTC))
        row = {
            "updated_at": now,
            "title": conversation.opening,
            "content": conversation.model_dump(mode="json", include={"setup", "messages"}),
            "search": _searchable("\n".join(message.content for message in conversation.messages)),
        }
        with self._database.transaction(exclusive=True) as connection:
            stored = connection.scalar(sa.select(conversations.c.content).filter_by(id=conversation.id, **self._own))
            if stored and over is not None and Conversation(**stored).messages != over:
                branch = {"id": uuid.uuid4().hex, "branch_of": conversation.id, "name": None}
                conversation = conversation.model_copy(update=branch)
            if not connection.execute(conversations.update().filter_by(id=conversation.id, **self._own), row).rowcount:
                new = conversation.model_dump(include={"id", "name", "branch_of"})
                connection.execute(conversations.insert(), {**new, **row, "created_at": now, **self._own})
        return conversation

    def open(self, conversation_id: str) -> Conversation:
        table = conversations.c
        query = sa.select(table.content, table.name, table.branch_of).filter_by(id=conversation_id, **self._own)
        with self._database.transaction() as connection:
            row = connection.execute(query).first()
        if row is None:
            raise InputError(_GONE)
        return Conversation(id=conversation_id, name=row.name, branch_of=row.branch_of, **row.content)

    def list(self, search: str = "", limit: int | None = None) -> builtins.list[ConversationTitle]:
        """Newest first. Each word of `search` must be in a chat's name or messages, in any case."""
        table, words = conversations.c, _searchable(search).split()[:MAX_SEARCH_WORDS]
        # A database folds only some alphabets' case. The messages are stored folded; the names are folded here.
        found = [sa.func.coalesce(table.search, "").contains(word[:MAX_NAME_LENGTH], autoescape=True) for word in words]
        query = sa.select(table.id, table.title, table.name, table.updated_at, table.branch_of, *found)
        query = query.filter_by(**self._own).order_by(table.updated_at.desc()).limit(None if words else limit)
        with self._database.transaction() as connection:
            rows = connection.execute(query).all()
        return [
            ConversationTitle(chat, name or title, updated_at.replace(tzinfo=UTC), branch_of is not None)
            for chat, title, name, updated_at, branch_of, *in_messages in rows
            if all(there or word in _searchable(name or "") for word, there in zip(words, in_messages, strict=True))
        ][:limit]

    def rename(self, conversation_id: str, name: str) -> None:
        """With an empty name, it goes by its first words again."""
        name = " ".join(_storable(name).split())
        if len(name) > MAX_NAME_LENGTH:
            raise InputError(f"A chat's name has at most {MAX_NAME_LENGTH} characters, and this has {len(name):,}.")
        with self._database.transaction() as connection:
            renaming = conversations.update().filter_by(id=conversation_id, **self._own)
            renamed = connection.execute(renaming, {"name": name or None}).rowcount
        if not renamed:
            raise InputError(_GONE)

    def delete(self, conversation_id: str) -> None:
        with self._database.transaction() as connection:
            connection.execute(conversations.delete().filter_by(id=conversation_id, **self._own))


def _storable(text: str) -> str:
    """PostgreSQL's text holds no NUL, and no database holds half a surrogate pair."""
    return text.replace("\0", "").encode(errors="replace").decode()


def _searchable(text: str) -> str:
    return _storable(text).casefold()
