"""Pydantic models that fail with an InputError in plain words."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from tokenpace.engine.core.errors import InputError


def _whole_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"character {error.start + 1} is not valid Unicode; save or send the text as UTF-8") from None
    return text


Text = Annotated[str, AfterValidator(_whole_unicode)]


def explain(error: ValidationError) -> str:
    problems = []
    for problem in error.errors():
        field = ".".join(str(part) for part in problem["loc"])
        message = problem["msg"].removeprefix("Value error, ").rstrip(".")
        if problem["type"] == "extra_forbidden":
            message = "there is no such field"
        elif isinstance(problem["input"], int | float):
            message += f", not {problem['input']}"
        problems.append(f"{field}: {message[0].lower()}{message[1:]}" if field else message)
    return "; ".join(problems) + "."


class Validated(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise InputError(explain(error)) from None
