"""Conversations, saved so that they can be reopened."""

import builtins
import contextlib
import json
import operator
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from typing import Any, Literal

import sqlalchemy as sa
from pydantic import BaseModel, Field

from tokenpace.engine.core.attachments import Attachment
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.images import Image
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.target import DEFAULT_MODEL
from tokenpace.engine.core.tools import Tool, ToolCall
from tokenpace.engine.history.database import Database, chunked
from tokenpace.engine.history.parts import Holder, PartWriter, read_whole, release, select_with, without_parts
from tokenpace.engine.history.redactor import Redactor
from tokenpace.engine.history.schema import NO_TIME, conversations

TITLE_LENGTH = 60
MAX_NAME_LENGTH = 200
_DAMAGED = (
    "This chat is damaged, and cannot be opened. Its replies are still in History. Delete it, or start a new one."
)
CHAT_GONE = "chat_gone"
"""The code of the error for a chat that has been deleted."""
_Row = dict[str, Any]


class ChatMessage(BaseModel):
    role: Literal["user", "assistant", "tool"]
    content: str
    run_id: str | None = None
    reasoning: str = Field(default="", exclude_if=operator.not_)
    tool_calls: tuple[ToolCall, ...] = Field(default=(), exclude_if=operator.not_)
    tool_call_id: str | None = Field(default=None, exclude_if=operator.not_)
    images: tuple[Image, ...] = Field(default=(), exclude_if=operator.not_)
    files: tuple[Attachment, ...] = Field(default=(), exclude_if=operator.not_)

    @classmethod
    def of(cls, run: Run, start: "ChatMessage | None" = None) -> "ChatMessage":
        """Returns a run's reply as a message. If the run continued the message `start`, the two are joined."""
        content, reasoning = (start.content, start.reasoning) if start else ("", "")
        content, reasoning = content + run.text, reasoning + run.reasoning
        return cls(role="assistant", content=content, reasoning=reasoning, tool_calls=run.tool_calls, run_id=run.id)

    def as_message(self) -> Message:
        return Message(**self.model_dump(exclude={"run_id"}))


class ChatSetup(BaseModel):
    """The choices that a conversation was last sent with."""

    target: str = DEFAULT_MODEL
    system: str | None = None
    raw: bool = False
    template: str | None = None
    tokenizer: str | None = None
    settings: Settings = Field(default_factory=Settings)
    tools: tuple[Tool, ...] = Field(default=(), exclude_if=operator.not_)

    def request(self, messages: Sequence[ChatMessage], continued: ChatMessage | None = None) -> Request:
        """Returns the request for the next reply, or for the rest of the `continued` one."""
        return Request(
            target=self.target,
            messages=[message.as_message() for message in [*messages, *([continued] if continued else [])]],
            continue_final_message=continued is not None and not self.raw,
            raw=self.raw,
            system=None if self.raw else self.system,
            template=None if self.raw else self.template,
            tokenizer=self.tokenizer,
            settings=self.settings,
            tools=self.tools,
        )


class Conversation(BaseModel):
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    setup: ChatSetup = Field(default_factory=ChatSetup)
    messages: list[ChatMessage] = []
    name: str | None = None
    """The name that the user gave the conversation, if any."""
    branch_of: str | None = None
    """The id of the conversation that this one was branched from."""

    @property
    def title(self) -> str:
        if self.name:
            return self.name
        first = self.messages[0] if self.messages else ChatMessage(role="user", content="")
        words = first.content[: 10 * TITLE_LENGTH].replace("\0", "").split() or [file.name for file in first.files]
        title = " ".join(words).replace("\0", "") or ("A picture" if first.images else "No prompt")
        return title if len(title) <= TITLE_LENGTH else title[: TITLE_LENGTH - 1] + "…"


@dataclass(frozen=True)
class ConversationTitle:
    id: str
    title: str
    updated_at: datetime
    is_branch: bool = False


class Conversations:
    def __init__(self, database: Database, owner: str | None = None, redactor: Redactor | None = None) -> None:
        self._database, self._redactor = database, redactor or Redactor()
        self._own = {} if owner is None else {"owner": owner}

    def of(self, owner: str, redactor: Redactor | None = None) -> "Conversations":
        """Returns a view that has only that visitor's conversations."""
        return Conversations(self._database, owner, redactor)

    def save(self, conversation: Conversation, over: Sequence[ChatMessage] | None = None) -> Conversation:
        """Stores a conversation. `over` is the stored messages as the caller last saw them.

        If the stored messages differ, another tab has continued the chat, and this version is saved as a branch.
        A conversation that has been deleted is refused.
        """
        with self._transaction(write=True) as connection:
            row, stored = self._read(connection, conversation.id)
            if over and row is None:
                raise _not_there(row)
            if stored and over is not None and stored.messages != over:
                branch = {"id": uuid.uuid4().hex, "branch_of": stored.id, "name": None}
                conversation, row = conversation.model_copy(update=branch), None
            elif stored:  # it may have been renamed since it was opened
                conversation = conversation.model_copy(update={"name": stored.name})
            self._write(connection, conversation, row, updated_at=datetime.now(UTC))
        self._database.damage.forget("chat", [conversation.id])
        return conversation

    def open(self, conversation_id: str) -> Conversation:
        with self._transaction() as connection:
            row, conversation = self._read(connection, conversation_id)
        if conversation is None:
            raise _not_there(row)
        return conversation

    def list(self, search: str = "", limit: int | None = None) -> builtins.list[ConversationTitle]:
        """Lists the chats, newest first, that have each word of `search` in their name, messages or files' names."""
        words = set(search.casefold().split())
        query = select_with(conversations, "content").filter_by(**self._own).order_by(conversations.c.updated_at.desc())
        # Searched in Python: SQLite and PostgreSQL fold case differently, and the stored text is JSON-escaped.
        with self._transaction() as connection, connection.execute(query.limit(None if words else limit)) as rows:
            return builtins.list(islice(filter(None, (self._listed(row, words) for row in rows)), limit))

    def rename(self, conversation_id: str, name: str) -> None:
        """Names a chat. An empty name restores the default title, the chat's first words."""
        name = " ".join(name.replace("\0", "").encode(errors="replace").decode().split())
        if len(name) > MAX_NAME_LENGTH:
            raise InputError(f"A chat's name has at most {MAX_NAME_LENGTH} characters, and this has {len(name):,}.")
        with self._transaction(write=True) as connection:
            row, stored = self._read(connection, conversation_id)
            if stored is None:
                raise _not_there(row)
            self._write(connection, stored.model_copy(update={"name": name or None}), row)

    def delete(self, *ids: str) -> None:
        for chunk in chunked(ids):
            with self._transaction(write=True) as connection:
                chosen = sa.select(conversations.c.id).filter_by(**self._own).where(conversations.c.id.in_(chunk))
                found = builtins.list(connection.scalars(chosen))
                connection.execute(conversations.delete().where(conversations.c.id.in_(found)))
                release(connection, ["chat"], found)
            self._database.damage.forget("chat", found)

    @contextlib.contextmanager
    def _transaction(self, write: bool = False) -> Iterator[sa.Connection]:
        with self._redactor.redacting_errors(), self._database.transaction(write=write) as connection:
            yield connection

    def _read(self, connection: sa.Connection, conversation_id: str) -> tuple[_Row | None, Conversation | None]:
        """Returns the row and its conversation. Both are None if it is missing; only the second if it is damaged."""
        query = select_with(conversations, "content").filter_by(id=conversation_id, **self._own)
        if (row := next(iter(read_whole(connection, query, ["content"])), None)) is not None:
            with self._database.damage.skipped("chat", conversation_id):
                return row, Conversation(id=conversation_id, **json.loads(row["content"]))
        return row, None

    def _write(self, connection: sa.Connection, conversation: Conversation, row: _Row | None, **values: Any) -> None:
        fields = conversation.model_dump(mode="json", exclude={"id"})
        content = {key: value for key, value in fields.items() if value is not None}
        part_writer, holder = PartWriter(), Holder("chat", conversation.id, (row or self._own).get("owner"))
        values |= {"title": conversation.title, "content": part_writer.of_value(holder, content, prompts=False)}
        if row:
            connection.execute(conversations.update().filter_by(id=conversation.id), values)
        else:
            connection.execute(conversations.insert(), {"id": conversation.id, **values, **self._own})
        part_writer.store(connection, replacing=True)

    def _listed(self, row: sa.Row, words: set[str]) -> ConversationTitle | None:
        """Returns the chat's entry if it has all the words. A damaged chat is listed, so that it can be deleted."""
        text, is_branch = str(row.title), False
        with self._database.damage.skipped("chat", row.id):
            content = json.loads(without_parts(row.content))
            files = [file["name"] for message in content["messages"] for file in message.get("files", ())]
            said = [message["content"] for message in content["messages"]]
            text = "\n".join([content.get("name", ""), *said, *files])
            is_branch = "branch_of" in content
        if words and not all(word in text.casefold() for word in words):
            return None
        return ConversationTitle(row.id, str(row.title), row.updated_at or NO_TIME, is_branch)


def _not_there(row: _Row | None) -> InputError:
    if row:
        return InputError(_DAMAGED)
    return InputError("That chat no longer exists. Choose another, or start a new one.", CHAT_GONE)
