"""Opening a model's files, with failures in plain words."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenpace.engine.backends.base import Backend, ModelFiles
from tokenpace.engine.core.errors import InputError, ModelError, TokenpaceError, brief
from tokenpace.engine.core.target import Target
from tokenpace.engine.models.store import MANIFEST
from tokenpace.engine.text.tokenizer import Tokenizer, load_saved_tokenizer, load_tokenizer


def read_tokenizer(folder: Path, trust_remote_code: bool) -> Tokenizer:
    with _explained(f"The tokenizer in {folder}"):
        return (load_saved_tokenizer if (folder / MANIFEST).is_file() else load_tokenizer)(folder, trust_remote_code)


def open_backend(files: ModelFiles) -> Backend:
    with _explained(str(files.target)):
        return _backend_class(files.target)(files)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except TokenpaceError:
        raise
    except Exception as error:
        raise explain_load_failure(name, error) from None


def explain_load_failure(name: str, error: Exception) -> TokenpaceError:
    text = str(error)
    if "trust_remote_code" in text:
        return InputError(f"{name} runs Python code of its own. If you trust it, start with --trust-remote-code.")
    if "weights_only" in text:  # torch's own message advises turning the protection off
        return ModelError(
            f"{name} has a .bin file that is damaged or holds more than weights, and could run code. "
            "Use a copy in safetensors."
        )
    if isinstance(error, MemoryError) or "out of memory" in text.lower():
        return ModelError(f"There is too little memory to load {name}. Unload a model or lower the precision.")
    return ModelError(f"{name} could not be loaded ({brief(error)}). Check its files, or try another device.")


def import_backend(target: Target) -> None:
    with _explained(str(target)):
        _backend_class(target)


def _backend_class(target: Target) -> Callable[[ModelFiles], Backend]:
    if target.device_kind == "openvino":
        from tokenpace.engine.backends.openvino.open import open_backend
    else:
        from tokenpace.engine.backends.pytorch.open import open_backend
    return open_backend
