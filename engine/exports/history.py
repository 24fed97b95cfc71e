"""Runs, chats and their figures."""

from tokenpace.engine.history.changes import Change
from tokenpace.engine.history.choices import Choices
from tokenpace.engine.history.conversations import (
    ChatMessage,
    ChatSetup,
    Conversation,
    Conversations,
    ConversationTitle,
)
from tokenpace.engine.history.history import History, Imported, RunFigures
from tokenpace.engine.history.logins import Logins
from tokenpace.engine.history.overview import GROUPINGS, Overview, RunGroup
from tokenpace.engine.history.place import StorageStatus
from tokenpace.engine.history.series import CONDITIONS, condition_of, marks_in
from tokenpace.engine.history.timeline import SPREAD, Line, Timeline, TimelinePoint
from tokenpace.engine.history.timings import Figure
