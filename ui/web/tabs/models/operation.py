"""A download, a load or an installation. It is the server's, so it outlives a reload and shows in every tab."""

import logging
import threading
from typing import Literal

from tokenpace.engine.core.errors import Cancelled, TokenpaceError, brief
from tokenpace.engine.core.events import Progress
from tokenpace.engine.core.stream import Stream

log = logging.getLogger(__name__)


class ModelOperation:
    def __init__(self, action: Literal["load", "store", "install"], subject: str, stream: Stream) -> None:
        """The subject is a target, or the backend to install."""
        self.action, self.subject = action, subject
        self.progress = Progress("resolve", "Starting")
        self.problem: TokenpaceError | None = None
        self.cancelled = False
        self._stream = stream
        self._thread = threading.Thread(target=self._follow, name="tokenpace-model-operation", daemon=True)
        self._thread.start()

    def is_going(self) -> bool:
        return self._thread.is_alive()

    def cancel(self) -> None:
        self.cancelled = True
        self._stream.cancel()

    def _follow(self) -> None:
        try:
            for event in self._stream:
                if isinstance(event, Progress):
                    self.progress = event
        except Cancelled:
            log.debug("The preparation of %s was cancelled", self.subject)
        except Exception as error:
            log.info("%s could not be prepared", self.subject, exc_info=True)
            self.problem = error if isinstance(error, TokenpaceError) else TokenpaceError(brief(error))
