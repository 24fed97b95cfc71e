"""The environment variables that Tokenpace reads. docs/reference.md is generated from their docstrings."""

import logging
import os
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from platformdirs import user_cache_path
from pydantic import AfterValidator, BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from tokenpace.engine.core.errors import InputError

PREFIX = "TOKENPACE_"
LEVELS = ("debug", "info", "warning", "error")
_LOG_HANDLER = "tokenpace-stderr"

UserPath = Annotated[Path, AfterValidator(Path.expanduser)]


def _is_on(text: Any) -> bool:
    """Reads a flag the way the `spaces` package does."""
    return str(text).lower() in ("1", "t", "true")


class Environment(BaseSettings):
    """Each field is read from TOKENPACE_ and its name. An empty variable counts as not set."""

    model_config = SettingsConfigDict(
        env_prefix=PREFIX,
        env_ignore_empty=True,
        env_nested_delimiter="_",
        env_nested_max_split=1,
        str_strip_whitespace=True,
        frozen=True,
    )

    home: UserPath | None = None
    """The data folder, with history, presets, tasks, `config.toml` and converted models. `doctor` shows it."""
    config: UserPath | None = None
    """A file to read instead of the data folder's `config.toml`."""
    supplied: UserPath | None = None
    """A folder of converted models that is only read, such as another data folder."""
    memory_budget: str | None = None
    """The memory that loaded models share, such as `8GB`. By default it is 80% of the machine's."""
    convert_timeout: int = Field(default=7200, ge=0, description="a whole number of seconds")
    """Each step of a conversion may take this many seconds."""
    compile: bool = Field(default=True, description="0 or 1")
    """`0` keeps CUDA from compiling its decode step."""
    kernels: bool = Field(default=True, description="0 or 1")
    """`0` makes OpenVINO use its own matrix products for int8 and int4 weights, instead of Tokenpace's kernel."""
    cxx: str | None = Field(default=None, validation_alias="CXX")
    """The C++ compiler for that kernel. By default it is the first of `g++`, `c++` and `clang++`."""
    machine: str | None = None
    """A lasting name for this machine in History, for containers whose host name changes."""
    log: str | None = None
    """Logs to standard error at this level: `debug`, `info`, `warning` or `error`."""

    parts: UserPath | None = None
    """Where llama.cpp, the OpenVINO exporter and the kernel are kept. By default it is the user's cache folder."""
    wheel_index: str | None = Field(default=None, repr=False)
    """llama.cpp's wheel comes from this package index, such as its makers' for your CUDA version."""
    cmake_args: str | None = Field(default=None, validation_alias="CMAKE_ARGS")
    """llama.cpp is built from source with these options, such as `-DGGML_CUDA=ON`."""
    ollama_models: UserPath | None = Field(default=None, validation_alias="OLLAMA_MODELS")
    """Where Ollama keeps its models, if not in the usual folder."""

    database_url: str | None = Field(default=None, repr=False)
    """History is kept in this PostgreSQL database instead of SQLite."""
    bucket: UserPath | None = None
    """The SQLite file is kept in this mounted bucket."""

    targets: str | None = None
    """The targets that the server prepares and offers, with commas between them."""
    proxy: str | None = None
    """`1` says that requests come through a proxy that sets `X-Forwarded-For`."""
    users: str | None = Field(default=None, repr=False)
    """The page and the API need one of these logins, written `ann:password,bob:password`."""
    limit: dict[str, Any] = {}
    """Sets one of public mode's limits, as in `TOKENPACE_LIMIT_REPLY_TOKENS=256`."""
    gpu_seconds: int = Field(default=60, ge=1, le=9999, description="a whole number from 1 to 9999")
    """One call to ZeroGPU lasts at most this many seconds."""

    space_id: str | None = Field(default=None, validation_alias="SPACE_ID")
    """Hugging Face sets this on a Space."""
    zero_gpu: Annotated[bool, BeforeValidator(_is_on)] = Field(default=False, validation_alias="SPACES_ZERO_GPU")
    """Hugging Face sets this on a ZeroGPU Space, where only a forked process can use the GPU."""
    space_host: str = Field(default="0.0.0.0", validation_alias="GRADIO_SERVER_NAME")
    """A Space listens on this address."""
    space_port: str = Field(default="7860", validation_alias="GRADIO_SERVER_PORT")
    """A Space listens on this port."""

    @property
    def on_a_space(self) -> bool:
        return bool(self.space_id)

    @property
    def parts_folder(self) -> Path:
        """Parts that are installed on demand live here, outside the virtual environment, so checkouts share them."""
        return self.parts or user_cache_path("tokenpace", appauthor=False)

    @staticmethod
    def secret(variable: str) -> str:
        """Reads a variable that the user names, such as the one with an endpoint's key."""
        return os.environ.get(variable, "").strip()


def environment() -> Environment:
    """Returns the current values, since a program may set a variable after it has imported Tokenpace."""
    return _environment_under(frozenset(os.environ.items()))


@lru_cache(maxsize=1)
def _environment_under(variables: frozenset[tuple[str, str]]) -> Environment:
    """Parses the environment. `variables` is only the cache key: parsing takes milliseconds."""
    try:
        return Environment()
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        wanted = Environment.model_fields[name].description or "valid text"
        raise InputError(f"{PREFIX}{name.upper()} should be {wanted}, not {problem['input']!r:.80}.") from None


def start_logging(verbose: bool = False) -> None:
    """Logs to standard error if `verbose` or TOKENPACE_LOG asks. A program's own logging set-up is left alone.

    Modules log to `logging.getLogger(__name__)`, and never a prompt, a reply or a key.
    """
    level = "debug" if verbose else (environment().log or "0").lower()
    level = {"1": "debug", "true": "debug", "false": "0"}.get(level, level)
    if level == "0":
        return
    if level not in LEVELS:
        raise InputError(f"TOKENPACE_LOG should be one of {', '.join(LEVELS)}, not {level[:80]!r}.")
    logger = logging.getLogger("tokenpace")
    if not any(handler.name == _LOG_HANDLER for handler in logger.handlers):
        handler = logging.StreamHandler()
        handler.name = _LOG_HANDLER
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(threadName)s %(name)s: %(message)s"))
        logger.addHandler(handler)
    elif not verbose:  # logging is set up already, and `--verbose` must win over TOKENPACE_LOG
        return
    logger.setLevel(level.upper())
