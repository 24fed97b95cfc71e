"""Messages that accompany a result, such as the `warnings` of a run or a report."""

from collections.abc import Iterable
from typing import Any, Literal, Self, get_args

from pydantic import GetCoreSchemaHandler
from pydantic_core import core_schema

Severity = Literal["serious", "warning", "info"]
"""A serious notice changes what the result means, a warning may, and info only explains."""

WITH_CODES = {"notice_codes": True}
"""Pass this as pydantic's `context` to store notices with their codes. Public JSON has only their text."""


class Notice(str):
    """A sentence for a person to read. Code decides by `code`, `field` and `severity`, and never by the text."""

    code: str
    field: str | None
    """The request's field that the notice is about, as a dotted path such as `settings.max_tokens`."""
    severity: Severity

    def __new__(cls, message: str, code: str = "", *, field: str | None = None, severity: Severity = "warning") -> Self:
        notice = super().__new__(cls, message)
        notice.code, notice.field, notice.severity = code, field, severity
        return notice

    def reworded(self, message: str) -> "Notice":
        """Returns the same notice with another text."""
        return Notice(message, self.code, field=self.field, severity=self.severity)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type, handler: GetCoreSchemaHandler) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(
            _read,
            json_schema_input_schema=core_schema.str_schema(),
            serialization=core_schema.plain_serializer_function_ser_schema(_write, info_arg=True),
        )


def as_notice(message: str) -> Notice:
    """Returns a notice as it is, and any other text as a warning with no code."""
    return message if isinstance(message, Notice) else Notice(message)


def by_severity(messages: Iterable[str]) -> list[Notice]:
    """Returns each message once, the most serious first, so that a shortened list keeps the serious ones."""
    notices = map(as_notice, dict.fromkeys(messages))
    return sorted(notices, key=lambda notice: get_args(Severity).index(notice.severity))


def _read(value: object) -> Notice:
    match value:
        case str():
            return as_notice(value)
        case {"message": str(message), "code": str(code), "field": str() | None as field, "severity": severity}:
            if severity in get_args(Severity):
                return Notice(message, code, field=field, severity=severity)
    raise ValueError("A notice must be text")


def _write(message: str, info: core_schema.SerializationInfo) -> str | dict[str, Any]:
    whole = info.context == WITH_CODES and isinstance(message, Notice)
    return {"message": str(message), **vars(message)} if whole else str(message)
