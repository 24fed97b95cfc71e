"""What stands between stored things and whoever is shown them."""

import contextlib
import logging
from collections.abc import Iterator
from typing import TypeVar

from tokenpace.engine.core.errors import TokenpaceError

log = logging.getLogger(__name__)
Shown = TypeVar("Shown")


class Redactor:
    """This one is the operator's, and hides nothing. A public server's hides its paths."""

    def redact(self, value: Shown) -> Shown:
        return value

    @contextlib.contextmanager
    def redacting_errors(self) -> Iterator[None]:
        """Around whatever can fail."""
        try:
            yield
        except TokenpaceError as error:
            if (shown := self.redact(error)) is error:
                raise
            log.info("A visitor's call failed", exc_info=True)
            raise shown from None
