"""A download or a load. It belongs to the server, so it goes on through a reload and shows in every tab."""

import logging
import threading

from tokenpace.engine.core.errors import Cancelled, TokenpaceError, brief
from tokenpace.engine.core.events import Progress
from tokenpace.engine.core.stream import Stream
from tokenpace.engine.core.target import Target

log = logging.getLogger(__name__)


class ModelOperation:
    def __init__(self, target: Target, loads: bool, stream: Stream) -> None:
        self.target, self.loads = target, loads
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
            log.debug("The preparation of %s was cancelled", self.target)
        except Exception as error:
            log.info("%s could not be prepared", self.target, exc_info=True)
            self.problem = error if isinstance(error, TokenpaceError) else TokenpaceError(brief(error))
