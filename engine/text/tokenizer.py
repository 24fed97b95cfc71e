"""A model's tokenizer, with only what Tokenpace needs from it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenpace.engine.core.files import read_json, read_text

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")


class Tokenizer(ABC):
    def __init__(self, named_tokens: dict[str, str], chat_template: str | None) -> None:
        self.named_tokens = named_tokens  # "bos_token" → "<s>", as templates use them
        self.chat_template = chat_template
        self.special_ids: frozenset[int] = frozenset()
        self.decoder_steps: tuple[str, ...] = ()

    @abstractmethod
    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int], with_special: bool = False) -> str:
        """With spaces exactly as the model wrote them."""

    @abstractmethod
    def token(self, token_id: int) -> str | None:
        """The vocabulary's spelling of an id, or None if it has no such id."""

    @abstractmethod
    def token_id(self, token: str) -> int | None: ...

    @abstractmethod
    def vocabulary(self) -> dict[str, int]: ...

    def as_json(self) -> str | None:
        """In the format of tokenizer.json, if it has one."""
        return None

    def named_id(self, name: str) -> int | None:
        token = self.named_tokens.get(name)
        return None if token is None else self.token_id(token)


class FastTokenizer(Tokenizer):
    """A `tokenizers.Tokenizer`, which nearly every model has."""

    def __init__(self, backend: Any, named_tokens: dict[str, str], chat_template: str | None) -> None:
        super().__init__(named_tokens, chat_template)
        # Some files are saved with these on, and would cut or pad a prompt in silence.
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self.special_ids = frozenset(i for i, t in backend.get_added_tokens_decoder().items() if t.special)
        if backend.decoder is not None:
            self.decoder_steps = _decoder_steps(json.loads(backend.decoder.__getstate__()))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self._backend.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids: Sequence[int], with_special: bool = False) -> str:
        return self._backend.decode(ids, skip_special_tokens=not with_special)

    def token(self, token_id: int) -> str | None:
        return self._backend.id_to_token(token_id) if token_id < 2**32 else None

    def token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def as_json(self) -> str:
        return self._backend.to_str()


class PythonTokenizer(Tokenizer):
    """A transformers tokenizer written in Python, as remote code tends to bring."""

    def __init__(self, inner: Any, named_tokens: dict[str, str], chat_template: str | None) -> None:
        super().__init__(named_tokens, chat_template)
        self._inner = inner
        self._ids = inner.get_vocab()
        self._tokens = {token_id: str(token) for token, token_id in self._ids.items()}
        self.special_ids = frozenset(inner.all_special_ids)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self._inner.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def decode(self, ids: Sequence[int], with_special: bool = False) -> str:
        return self._inner.decode(list(ids), skip_special_tokens=not with_special, clean_up_tokenization_spaces=False)

    def token(self, token_id: int) -> str | None:
        return self._tokens.get(token_id)

    def token_id(self, token: str) -> int | None:
        return self._ids.get(token)

    def vocabulary(self) -> dict[str, int]:
        return self._ids


def has_tokenizer(folder: Path) -> bool:
    """A config alone is not enough: transformers would build an empty vocabulary from it."""
    if any((folder / name).is_file() for name in TOKENIZER_FILES):
        return True
    return "auto_map" in read_json(folder / "tokenizer_config.json")


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Tokenizer:
    """Built by transformers, which corrects some models' files as it reads them."""
    from transformers import AutoTokenizer

    inner = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, local_files_only=True)
    named_tokens = _named_tokens(inner.special_tokens_map)
    template = _default_template(inner.chat_template)
    if backend := getattr(inner, "backend_tokenizer", None):
        return FastTokenizer(backend, named_tokens, template)
    return PythonTokenizer(inner, named_tokens, template)


def load_saved_tokenizer(folder: Path, trust_remote_code: bool = False) -> Tokenizer:
    """For a folder that transformers has just saved, so that there is nothing left to correct.

    Importing transformers brings in torch: seconds and hundreds of megabytes that OpenVINO does not need.
    """
    if not (folder / "tokenizer.json").is_file():
        return load_tokenizer(folder, trust_remote_code)
    import tokenizers

    config = read_json(folder / "tokenizer_config.json")
    template_file = folder / "chat_template.jinja"
    template = read_text(template_file) if template_file.is_file() else config.get("chat_template")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return FastTokenizer(backend, _named_tokens(config), _default_template(template))


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    values = {name: value.get("content") if isinstance(value, dict) else value for name, value in config.items()}
    return {name: value for name, value in values.items() if name.endswith("_token") and isinstance(value, str)}


def _default_template(template: str | dict[str, str] | None) -> str | None:
    return template.get("default") if isinstance(template, dict) else template


def _decoder_steps(decoder: dict[str, Any]) -> tuple[str, ...]:
    if decoder["type"] != "Sequence":
        return (decoder["type"],)
    return tuple(step for inner in decoder["decoders"] for step in _decoder_steps(inner))
