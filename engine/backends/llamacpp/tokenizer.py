"""Reads the tokenizer, chat template and end tokens that a GGUF file holds."""

import ctypes
import re
import weakref
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenpace.engine.backends.llamacpp.header import GgufHeader, read_header
from tokenpace.engine.backends.llamacpp.library import library, load_file
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.text.tokenizer import Tokenizer

_DECODER_STEPS = {"gpt2": ("ByteLevel",), "llama": ("ByteFallback",), "gemma4": ("ByteFallback",)}
# Some of llama.cpp's pre-tokenizers use a recursive regex matcher, whose stack overflows on a longer run of characters.
_LONG_RUN = re.compile(r"(?<!\S)\S{4000}|(?<!\W)\W{4000}")
_PIECE_BYTES = 256
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


class GgufTokenizer(Tokenizer):
    """Wraps llama.cpp's own tokenizer, which is loaded without the weights."""

    def __init__(self, path: Path) -> None:
        self._llama = llama = library()
        header = read_header(path)
        model = load_file(path, vocab_only=True)
        weakref.finalize(self, llama.llama_model_free, model).atexit = False
        self._vocab = vocab = llama.llama_model_get_vocab(model)
        if llama.llama_vocab_type(vocab) == llama.LLAMA_VOCAB_TYPE_NONE:
            raise InputError(f"{path} has no tokenizer. Name the model that it was made from as its tokenizer.")
        self._size = llama.llama_vocab_n_tokens(vocab)
        kinds = [llama.llama_vocab_get_attr(vocab, token) for token in range(self._size)]
        self._spellings = {
            token: llama.llama_vocab_get_text(vocab, token).decode(errors="replace")
            for token, kind in enumerate(kinds)
            if not kind & llama.LLAMA_TOKEN_ATTR_UNUSED  # padding, up to the width of the output
        }
        self._ids = {spelling: token for token, spelling in self._spellings.items()}
        named = {name: getattr(llama, f"llama_vocab_{name}")(vocab) for name in ("bos", "eos", "pad", "sep")}
        template = header.values.get("tokenizer.chat_template")
        super().__init__(
            {f"{name}_token": self._spellings[token] for name, token in named.items() if token in self._spellings},
            template if isinstance(template, str) else None,
        )
        special = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN
        self.special_ids = frozenset(token for token, kind in enumerate(kinds) if kind & special)
        self.decoder_steps = _DECODER_STEPS.get(str(header.values.get("tokenizer.ggml.model")), ())
        ends = [token for token in range(self._size) if llama.llama_vocab_is_eog(vocab, token)]
        self.generation_config = {**_sampling_of(header), "eos_token_id": ends}
        if context_length := header.size("context_length"):
            self.generation_config["max_position_embeddings"] = context_length

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        first, *rest = _without_long_runs(text)
        ids = self._tokenize(first.encode(errors="replace"), add_special_tokens)
        return ids + [token for part in rest for token in self._continuation(part.encode(errors="replace"))]

    def decode(self, ids: Sequence[int], with_special: bool = False) -> str:
        shown = (token for token in ids if token in self._spellings and (with_special or token not in self.special_ids))
        text = b"".join(map(self._piece, shown)).decode(errors="replace")
        return text.removeprefix(" ") if self._adds_space else text

    def token(self, token_id: int) -> str | None:
        return self._spellings.get(token_id)

    def token_id(self, token: str) -> int | None:
        return self._ids.get(token)

    def vocabulary(self) -> dict[str, int]:
        return self._ids

    def for_grammar(self) -> Any:
        from llguidance import TokenizerWrapper

        return TokenizerWrapper(_GrammarView(self))

    @cached_property
    def _adds_space(self) -> bool:
        return b"".join(map(self._piece, self._tokenize(b"a"))) == b" a"

    def _tokenize(self, text: bytes, add_special_tokens: bool = False, parse_special: bool = True) -> list[int]:
        room = len(text) + 8
        while True:
            ids = (ctypes.c_int32 * room)()
            count = self._llama.llama_tokenize(
                self._vocab, text, len(text), ids, room, add_special_tokens, parse_special
            )
            if count >= 0:
                return ids[:count]
            room = -count

    def _continuation(self, text: bytes, parse_special: bool = True) -> list[int]:
        """Tokenises the rest of a text, without the space that some tokenizers put before a first word."""
        if not self._adds_space:
            return self._tokenize(text, parse_special=parse_special)
        return self._tokenize(b"\x02" + text, parse_special=parse_special)[len(self._tokenize(b"\x02")) :]

    def _piece(self, token: int, room: int = _PIECE_BYTES) -> bytes:
        buffer = ctypes.create_string_buffer(room)
        length = self._llama.llama_token_to_piece(self._vocab, token, buffer, room, 0, True)
        return buffer.raw[:length] if length >= 0 else self._piece(token, -length)


class _GrammarView:
    """Presents a tokenizer that has no tokenizer.json in the form that llguidance asks for."""

    def __init__(self, tokenizer: GgufTokenizer) -> None:
        self._tokenizer = tokenizer
        self.bos_token_id = tokenizer.named_id("bos_token")
        self.eos_token_id = next(iter(tokenizer.generation_config["eos_token_id"]), 0)
        self.tokens = [tokenizer._piece(token) if tokenizer.token(token) else b"" for token in range(tokenizer._size)]
        self.special_token_ids = sorted(tokenizer.special_ids)

    def __call__(self, text: str | bytes) -> list[int]:
        if isinstance(text, bytes):  # llguidance then passes whole characters, as str
            raise TypeError("text only")
        return self._tokenizer._continuation(text.encode(), parse_special=False)


def _sampling_of(header: GgufHeader) -> dict[str, Any]:
    values = {ours: header.values.get(f"general.sampling.{theirs}") for ours, theirs in _SAMPLING_KEYS.items()}
    sampling = {key: round(value, 6) for key, value in values.items() if isinstance(value, int | float)}
    return sampling | {"do_sample": True} if sampling.get("temperature") else sampling


def _without_long_runs(text: str) -> list[str]:
    parts = []
    while run := _LONG_RUN.search(text):
        parts.append(text[: run.end()])
        text = text[run.end() :]
    return [*parts, text]
