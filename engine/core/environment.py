"""Every environment variable that Tokenpace reads. docs/using.md lists them."""

import os
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from platformdirs import user_cache_path
from pydantic import AfterValidator, BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from tokenpace.engine.core.errors import InputError

PREFIX = "TOKENPACE_"

UserPath = Annotated[Path, AfterValidator(Path.expanduser)]


def _is_on(text: Any) -> bool:
    """As the `spaces` package reads it."""
    return str(text).lower() in ("1", "t", "true")


class Environment(BaseSettings):
    """A field is the variable of its name, after TOKENPACE_. An empty variable is not set."""

    model_config = SettingsConfigDict(
        env_prefix=PREFIX,
        env_ignore_empty=True,
        env_nested_delimiter="_",
        env_nested_max_split=1,
        str_strip_whitespace=True,
        frozen=True,
    )

    home: UserPath | None = None
    config: UserPath | None = None
    supplied: UserPath | None = None
    memory_budget: str | None = None
    convert_timeout: int = Field(default=7200, ge=0, description="a whole number of seconds")
    compile: bool = Field(default=True, description="0 or 1")
    machine: str | None = None
    log: str | None = None

    parts: UserPath | None = None
    wheel_index: str | None = Field(default=None, repr=False)
    cmake_args: str | None = Field(default=None, validation_alias="CMAKE_ARGS")
    ollama_models: UserPath | None = Field(default=None, validation_alias="OLLAMA_MODELS")

    database_url: str | None = Field(default=None, repr=False)
    bucket: UserPath | None = None

    targets: str | None = None
    proxy: str | None = None
    users: str | None = Field(default=None, repr=False)
    limit: dict[str, Any] = {}
    """TOKENPACE_LIMIT_NAME, by name."""
    gpu_seconds: int = Field(default=60, ge=1, le=9999, description="a whole number from 1 to 9999")

    space_id: str | None = Field(default=None, validation_alias="SPACE_ID")
    zero_gpu: Annotated[bool, BeforeValidator(_is_on)] = Field(default=False, validation_alias="SPACES_ZERO_GPU")
    """On such a Space, the GPU can be used only in a process that is forked for it."""
    space_host: str = Field(default="0.0.0.0", validation_alias="GRADIO_SERVER_NAME")
    space_port: str = Field(default="7860", validation_alias="GRADIO_SERVER_PORT")

    @property
    def on_a_space(self) -> bool:
        return bool(self.space_id)

    @property
    def parts_folder(self) -> Path:
        """For what is installed on demand: outside the virtual environment, so that every checkout shares it."""
        return self.parts or user_cache_path("tokenpace", appauthor=False)

    @staticmethod
    def secret(variable: str) -> str:
        """From a variable that the user names, such as an endpoint's key."""
        return os.environ.get(variable, "").strip()


def environment() -> Environment:
    """As it is now, since a program may set a variable after it has imported Tokenpace."""
    return _environment_under(frozenset(os.environ.items()))


@lru_cache(maxsize=1)
def _environment_under(variables: frozenset[tuple[str, str]]) -> Environment:
    """Reading takes milliseconds, and each request asks several times."""
    try:
        return Environment()
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        wanted = Environment.model_fields[name].description or "valid text"
        raise InputError(f"{PREFIX}{name.upper()} should be {wanted}, not {problem['input']!r:.80}.") from None
