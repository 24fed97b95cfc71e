"""A study's form, request and result as stored text."""

import functools
import json
import logging
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import BaseModel, TypeAdapter

from tokenpace.engine.core.errors import InputError, StorageError
from tokenpace.engine.core.notices import WITH_CODES
from tokenpace.engine.history.storage import log_without_message
from tokenpace.engine.history.studies import DAMAGED

log = logging.getLogger(__name__)
Value = TypeVar("Value")


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def encode_form(form: dict[str, Any] | None) -> str | None:
    try:
        return None if form is None else json.dumps(form)
    except (TypeError, ValueError) as error:
        raise InputError(f"A study's form must be JSON: {error}.") from error


def encode_result(kind: type, result: object) -> str | None:
    return None if result is None else json.dumps(_adapter(kind).dump_python(result, mode="json", context=WITH_CODES))


def encode_request(request: BaseModel) -> str | None:
    """Returns the request with absolute paths, or None if it holds what JSON cannot, such as a function."""
    whole = request.model_copy(update={name: value.absolute() for name, value in request if isinstance(value, Path)})
    try:
        return json.dumps(whole.model_dump(mode="json", exclude_unset=True))
    except ValueError:
        log.info("A %s cannot be stored", type(request).__name__, exc_info=True)
        return None


def decode(kind: type[Value], text: str | None) -> Value | None:
    try:
        return None if text is None else _adapter(cast(type, kind)).validate_python(json.loads(text))
    except ValueError as error:
        log_without_message(log, "A stored study cannot be read", error)
        raise StorageError(DAMAGED) from None
