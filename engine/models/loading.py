"""Opens a model's tokenizer and backend, and explains a failure in plain words."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenpace.engine.backends.base import Backend
from tokenpace.engine.backends.failures import explain_load_failure
from tokenpace.engine.backends.provider import ModelFiles
from tokenpace.engine.backends.registry import provider_of, providers
from tokenpace.engine.backends.source import ENCODER_MODULES
from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.target import Target
from tokenpace.engine.text.tokenizer import Tokenizer, load_tokenizer

log = logging.getLogger(__name__)


def read_tokenizer(folder: Path, trust_remote_code: bool) -> Tokenizer:
    with _explained(f"The tokenizer in {folder}"):
        if folder.is_file():
            return next(filter(None, (provider.read_tokenizer(folder) for provider in providers())))
        return load_tokenizer(folder, trust_remote_code)


def open_backend(files: ModelFiles) -> Backend:
    if (files.folder / ENCODER_MODULES).is_file():
        raise InputError(
            f"{files.target.model} is a sentence encoder, not a causal language model: it gives embeddings, and "
            "writes no text. Choose a text-generation model."
        )
    with _explained(str(files.target)):
        return provider_of(files.target.device).open(files)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except TokenpaceError:
        raise
    except Exception as error:
        log.info("%s could not be loaded", name, exc_info=True)
        raise explain_load_failure(name, error) from error


def import_backend(target: Target) -> None:
    with _explained(str(target)):
        provider_of(target.device).import_library()
