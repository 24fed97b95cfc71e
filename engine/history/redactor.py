"""The interface for removing the server's paths from stored records and errors before they are shown."""

import contextlib
import logging
from collections.abc import Iterator
from typing import TypeVar

from tokenpace.engine.core.errors import TokenpaceError

log = logging.getLogger(__name__)
Shown = TypeVar("Shown")


class Redactor:
    """This base class redacts nothing, as suits the operator. A public server uses a subclass that redacts paths."""

    def redact(self, value: Shown) -> Shown:
        return value

    @contextlib.contextmanager
    def redacting_errors(self) -> Iterator[None]:
        """Redacts file paths from any error raised in this block."""
        try:
            yield
        except TokenpaceError as error:
            if (shown := self.redact(error)) is error:
                raise
            log.info("A visitor's call failed", exc_info=True)
            raise shown from None
