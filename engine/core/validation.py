"""Pydantic models that fail with an InputError in plain words."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import parse_size


def _whole_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"character {error.start + 1} is not valid Unicode; save or send the text as UTF-8") from None
    return text


Text = Annotated[str, AfterValidator(_whole_unicode)]


def one_as_tuple(value: Any) -> Any:
    """Lets a field that holds several values be given just one."""
    return (value,) if isinstance(value, str | int | Target) else value


def size_in_bytes(value: Any) -> Any:
    """Lets a number of bytes be given as text, such as 4GB."""
    return parse_size(value) if isinstance(value, str) else value


def _problems(error: ValidationError) -> Iterator[tuple[str, str]]:
    for problem in error.errors():
        path = [str(part) for part in problem["loc"]]
        inner = getattr(problem.get("ctx", {}).get("error"), "problems", ())
        if inner:  # the problems of a nested model
            yield from ((".".join(filter(None, [*path, field])), message) for field, message in inner)
            continue
        message = problem["msg"].removeprefix("Value error, ").rstrip(".")
        message = message.replace("Input should", "It should").replace("Tuple should", "It should")
        message = message.replace(" after validation", "")
        if problem["type"] == "extra_forbidden":
            message = "there is no such field"
        elif problem["type"] == "float_parsing":
            message = f"{problem['input']!r:.80} is not a number. Write it in digits, with a point as in 0.7"
        elif problem["type"] in ("int_parsing", "int_from_float"):
            message = f"{problem['input']!r:.80} is not a whole number. Write it in digits only"
        elif problem["type"] in ("too_short", "too_long") and isinstance(problem["input"], str):
            message = message.replace("Value should", "It should").replace(" item", " character")
        elif isinstance(problem["input"], int | float):
            message += f", not {problem['input']}"
        yield ".".join(path), f"{message[0].lower()}{message[1:]}" if path else message


def explain(error: ValidationError) -> str:
    return "; ".join(f"{field}: {message}" if field else message for field, message in _problems(error)) + "."


class Validated(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            refusal = InputError(explain(error))
            refusal.problems = tuple(_problems(error))
            refusal.field = refusal.problems[0][0] or None
            raise refusal from None
