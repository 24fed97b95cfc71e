"""Loads and saves a model's tokenizer, without importing transformers where tokenizer.json is enough."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenpace.engine.core.files import read_json, read_text, write_atomically

PIPELINE, CONFIG, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
VERBATIM_CLASS = "PreTrainedTokenizerFast"
"""This is the only class in transformers that reads tokenizer.json without changing it."""
TOKENIZER_FILES = (PIPELINE, "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")
_ADDED_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Tokenizer(ABC):
    """What Tokenpace needs from a tokenizer, whichever library runs it."""

    def __init__(self, named_tokens: dict[str, str], chat_template: str | None) -> None:
        self.named_tokens = named_tokens  # "bos_token" → "<s>", as templates use them
        self.chat_template = chat_template
        self.special_ids: frozenset[int] = frozenset()
        self.decoder_steps: tuple[str, ...] = ()
        self.generation_config: dict[str, Any] = {}  # a GGUF file holds this beside its tokenizer

    @abstractmethod
    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int], with_special: bool = False) -> str:
        """Returns the text of these ids, with spaces exactly as the model wrote them."""

    @abstractmethod
    def token(self, token_id: int) -> str | None:
        """Returns the vocabulary's spelling of an id, or None if it has no such id."""

    @abstractmethod
    def token_id(self, token: str) -> int | None: ...

    @abstractmethod
    def vocabulary(self) -> dict[str, int]: ...

    def as_json(self) -> str | None:
        """Returns the tokenizer in the format of tokenizer.json, or None if it has no such form."""
        return None

    def for_grammar(self) -> Any:
        """Returns what llguidance builds its vocabulary from, or None if there is nothing that it reads."""
        return self.as_json()

    @cached_property
    def special_tokens(self) -> frozenset[str]:
        return frozenset(filter(None, map(self.token, self.special_ids)))

    def named_id(self, name: str) -> int | None:
        token = self.named_tokens.get(name)
        return None if token is None else self.token_id(token)


class FastTokenizer(Tokenizer):
    """Wraps a `tokenizers.Tokenizer`, which nearly every model has."""

    def __init__(self, backend: Any, named_tokens: dict[str, str], chat_template: str | None) -> None:
        super().__init__(named_tokens, chat_template)
        # Some tokenizer files have truncation or padding turned on, which would silently change a prompt.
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
    """Wraps a transformers tokenizer that is written in Python, as models with their own code often have."""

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
    """Whether a folder has a vocabulary. From a config alone, transformers would build an empty one."""
    return any((folder / name).is_file() for name in TOKENIZER_FILES) or "auto_map" in read_json(folder / CONFIG)


def runs_own_code(folder: Path, trust_remote_code: bool) -> bool:
    return trust_remote_code and "auto_map" in read_json(folder / CONFIG)


def is_read_directly(folder: Path, trust_remote_code: bool) -> bool:
    return (folder / PIPELINE).is_file() and not runs_own_code(folder, trust_remote_code)


def was_saved_verbatim(folder: Path) -> bool:
    saved_by = read_json(folder / CONFIG).get("tokenizer_class")
    return saved_by in (VERBATIM_CLASS, "TokenizersBackend") and (folder / PIPELINE).is_file()


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Tokenizer:
    """Loads a folder's tokenizer. `AutoTokenizer` is only a fallback, as it replaces tokenizer.json's pipeline."""
    if is_read_directly(folder, trust_remote_code):
        return _read_pipeline(folder)
    from transformers import AutoTokenizer

    inner = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, local_files_only=True)
    named_tokens = _named_tokens(inner.special_tokens_map)
    template = _default_template(inner.chat_template)
    if backend := getattr(inner, "backend_tokenizer", None):
        return FastTokenizer(backend, named_tokens, template)
    return PythonTokenizer(inner, named_tokens, template)


def save_tokenizer(original: Path, folder: Path, fill_from: Path | None = None) -> None:
    """Saves a tokenizer that `AutoTokenizer` reads unchanged. The config is written last, to mark a complete save."""
    tokenizer, saved = _read_pipeline(original), fill_from or folder
    write_atomically(folder / PIPELINE, tokenizer.as_json())
    if template := tokenizer.chat_template or read_chat_template(saved):
        write_atomically(folder / TEMPLATE, template)
    # A named token that a class of transformers made up would be added to the vocabulary, so it is left out.
    named = _named_tokens(read_json(saved / CONFIG)) | tokenizer.named_tokens
    config: dict[str, Any] = {name: token for name, token in named.items() if tokenizer.token_id(token) is not None}
    config |= {"tokenizer_class": VERBATIM_CLASS, "clean_up_tokenization_spaces": False}
    if length := read_json(original / CONFIG).get("model_max_length"):
        config["model_max_length"] = length
    write_atomically(folder / CONFIG, json.dumps(config, indent=2))


def read_chat_template(folder: Path) -> str | None:
    if (folder / TEMPLATE).is_file():
        return read_text(folder / TEMPLATE)
    configs = (read_json(folder / name) for name in ("chat_template.json", CONFIG))  # the first is a processor's
    return _default_template(next(filter(None, (config.get("chat_template") for config in configs)), None))


def _read_pipeline(folder: Path) -> FastTokenizer:
    import tokenizers

    backend = tokenizers.Tokenizer.from_file(str(folder / PIPELINE))
    config = read_json(folder / CONFIG)
    if "added_tokens_decoder" not in config:  # older models name their special tokens in another file
        config |= read_json(folder / "special_tokens_map.json")
    # The config can know added tokens that tokenizer.json lacks. They take the next ids, so they go in order.
    for _, token in sorted(config.get("added_tokens_decoder", {}).items(), key=lambda entry: int(entry[0])):
        options = {name: token[name] for name in _ADDED_TOKEN_OPTIONS if name in token}
        backend.add_tokens([tokenizers.AddedToken(token["content"], **options)])
    named = _named_tokens(config)
    by_id, model_config = backend.get_added_tokens_decoder(), read_json(folder / "config.json")
    for name in {"bos_token", "eos_token"} - set(config):  # as in GPT-2, whose class knows them
        if isinstance(number := model_config.get(f"{name}_id"), int) and number in by_id:
            named[name] = by_id[number].content
    added = {token.content: token for token in by_id.values()}
    extra = config.get("additional_special_tokens") or config.get("extra_special_tokens")
    listed = extra if isinstance(extra, list) else []
    unmarked = [token for token in listed if isinstance(token, str) and token not in added]
    for token in (*named.values(), *unmarked):
        if backend.token_to_id(token) is not None and not (token in added and added[token].special):
            backend.add_special_tokens([token])
    return FastTokenizer(backend, named, read_chat_template(folder))


def _default_template(template: str | dict[str, str] | list[dict[str, str]] | None) -> str | None:
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    return template.get("default") if isinstance(template, dict) else template


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    extra = config.get("extra_special_tokens")
    config = config | extra if isinstance(extra, dict) else config
    values = {name: value.get("content") if isinstance(value, dict) else value for name, value in config.items()}
    return {name: value for name, value in values.items() if name.endswith("_token") and isinstance(value, str)}


def _decoder_steps(decoder: dict[str, Any]) -> tuple[str, ...]:
    if decoder["type"] != "Sequence":
        return (decoder["type"],)
    return tuple(step for inner in decoder["decoders"] for step in _decoder_steps(inner))
