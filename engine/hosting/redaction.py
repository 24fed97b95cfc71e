"""Removes the server's file paths from everything that visitors and API callers are shown."""

import copy
import dataclasses
import hashlib
import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tokenpace.engine.core.errors import StorageError, TokenpaceError
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.validation import Validated
from tokenpace.engine.history.redactor import Redactor, Shown
from tokenpace.engine.serving.recorder import NOT_STORED

_PATH_TAIL = r"""[^\s'"()]*?(?=[.,:;]?(?:[\s'"()]|$))"""
_ANY_PATH = r"(?<![^\s'\"(\[=`])(?!(?:/v1)?(?:/chat)?/completions\b(?!/))(?:~?/|[A-Za-z]:\\|\\\\)(?=[\w.])"
# What the visitor or the model wrote stays exactly as it is.
_VERBATIM = {"prompt", "text", "stop", "json_schema", "choices", "tokens", "worst_tokens"}
_VERBATIM |= {"title", "prompts", "system", "context", "columns", "reply", "answer", "expected"}
_VERBATIM |= {"variant", "check", "confusion", "log_likelihoods"}
_VERBATIM |= {"reasoning", "tool_calls", "reply_format", "written", "prompt_choices"}
# In a request, only these fields can hold a server's path. The rest is the visitor's own text.
_TARGETS = {"target", "targets", "reference", "draft", "contenders", "requests", "settings"}
_NUMBERS = {"token_ids", "prompt_token_ids", "token_times_s", "times_s", "samples", "logit_bias"}
_NO_STORAGE = "This server's storage cannot be used just now. Try again later."


def redact_paths(text: str, folders: Mapping[str, str]) -> str:
    """Replaces each of the `folders`, which may have spaces, with its name, and any other path with an ellipsis."""
    names = {sys.prefix: "…", str(Path.home()): "…", **folders}
    for folder in sorted((folder for folder in names if Path(folder).name), key=len, reverse=True):
        text = re.sub(rf"(?<![\w/]){re.escape(folder)}(?![\w-])", names[folder].replace("\\", r"\\"), text)
    return re.sub(rf"(?:{_ANY_PATH}|…[/\\]|\bhttps?://){_PATH_TAIL}", "…", text)


class PathRedactor(Redactor):
    """Redacts paths for visitors. A model that is a folder is called by the last part of its path."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._names: dict[str, str] = {}

    def add(self, models: Iterable[str]) -> None:
        for model in models:
            if Path(model).is_absolute() and model not in self._names:
                name = Path(model).name.replace("@", "-")
                if name in self._names.values():
                    name += f"-{hashlib.sha256(os.fsencode(model)).hexdigest()[:6]}"
                self._names = {**self._names, model: name}  # replaced whole, as other threads read it

    def of(self, model: str) -> str:
        """Returns the name by which visitors know a model."""
        return self._names.get(model, model)

    def real(self, target: str) -> str:
        """Turns a target as visitors know it back into one with the model's path."""
        model, at, placement = target.rpartition("@")
        return next((folder for folder, name in self._names.items() if name == model), model) + at + placement

    def replacements(self) -> dict[str, str]:
        """Returns each folder that a message must not show, with the text that replaces it."""
        from huggingface_hub import constants

        return {str(self._home): "…", constants.HF_HUB_CACHE: "…", **self._names}

    def redact(self, value: Shown) -> Shown:
        """Returns a copy of an event, run, report or error that has no path anywhere in it."""
        return self._redact(value, {})

    def _redact(self, value: Any, done: dict[object, Any]) -> Any:
        key = value if type(value) is str else id(value)
        if key not in done:
            done[key] = value, self._copy(value, done)  # holding the original keeps its id unique
        return done[key][1]

    def _copy(self, value: Any, done: dict[object, Any]) -> Any:
        def each(fields: Iterable[str]) -> dict[str, Any]:
            return {name: self._redact(getattr(value, name), done) for name in set(fields) - _VERBATIM - _NUMBERS}

        match value:
            case Notice() if value.code == NOT_STORED:  # its reason can name the database's host
                return value.reworded("This run was not stored.")
            case Notice():
                return value.reworded(redact_paths(value, self.replacements()))
            case str():
                return redact_paths(value, self.replacements()) if "/" in value or "\\" in value else value
            case Path():
                return Path(value.name)
            case TokenpaceError():
                error = type(value).__new__(type(value))
                vars(error).update(vars(value))
                error.args = (_NO_STORAGE if isinstance(value, StorageError) else self._redact(str(value), done),)
                return error
            case BaseModel():
                fields = type(value).model_fields.keys()
                hidden = each(fields & _TARGETS if isinstance(value, Validated) else fields)
                return value.model_copy(update={k: v for k, v in hidden.items() if v is not getattr(value, k)})
            case dict():
                return {self._redact(k, done): v if k in _VERBATIM else self._redact(v, done) for k, v in value.items()}
            case list() | tuple() | set():
                return getattr(value, "_make", type(value))([self._redact(item, done) for item in value])
            case _ if dataclasses.is_dataclass(value):
                twin = copy.copy(value)
                for name, item in each(field.name for field in dataclasses.fields(value)).items():
                    object.__setattr__(twin, name, item)
                return twin
        return value
