"""Storing one turn of a chat: the message when it is sent, and the reply when it has ended."""

import logging
import uuid

from tokenpace.engine.core.errors import StorageError
from tokenpace.engine.history.conversations import ChatMessage, Conversation, Conversations

log = logging.getLogger(__name__)


class ChatSaving:
    def __init__(self, conversations: Conversations, before: Conversation, stored: list[ChatMessage]) -> None:
        """`stored` is what the page last knew to be stored of it."""
        self._conversations, self._before, self._stored = conversations, before, stored
        self._is_aside = False
        self.question: Conversation | None = None
        """The chat with the new message, as it was stored."""

    def keep_question(self, draft: Conversation) -> None:
        """An edit waits in a branch, so that the turns which it replaces are safe until it has a reply."""
        earlier = self._before.messages
        if draft.messages == earlier[: len(draft.messages)]:  # nothing new was said
            return
        self._is_aside = draft.messages[: len(earlier)] != earlier
        if self._is_aside:
            draft = draft.model_copy(update={"id": uuid.uuid4().hex, "branch_of": draft.id, "name": None})
        try:
            self.question = self._conversations.save(draft, over=self._stored)
        except StorageError:  # it is tried again with the reply, and reported then
            log.info("A chat's message could not be stored", exc_info=True)

    def keep_reply(self, answered: Conversation) -> Conversation:
        if (question := self.question) and not self._is_aside:
            answered = question.model_copy(update={"messages": answered.messages})
            return self._conversations.save(answered, over=question.messages)
        saved = self._conversations.save(answered, over=self._stored)
        self.take_back()
        return saved

    def take_back(self) -> None:
        """For a message that goes back to its box."""
        if not (question := self.question):
            return
        try:
            if question.id == self._before.id and self._before.messages:
                self._conversations.save(self._before, over=question.messages)
            else:
                self._conversations.delete(question.id)
        except StorageError:
            log.info("A chat's unanswered message stays stored", exc_info=True)
