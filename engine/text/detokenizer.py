"""Turns tokens into text one at a time, at a cost that does not grow with the reply."""

import codecs
import re
from collections.abc import Sequence

from tokenpace.engine.text.tokenizer import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_MAX_WAITING_TOKENS = 16


def _byte_level_alphabet() -> dict[str, int]:
    """Maps byte-level BPE's characters to bytes. It spells a printable byte as itself, and the rest from U+0100 up."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}


_BYTE_OF = _byte_level_alphabet()


class Detokenizer:
    """Decodes one reply as it grows, working on each token's bytes where the tokenizer exposes them.

    Comparing decoded strings, as `tokenizers.DecodeStream` does, cannot tell half a character from a
    real U+FFFD, and holds back whole characters that share a token with the start of the next one.
    """

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._byte_level = tokenizer.decoder_steps == ("ByteLevel",)
        self._byte_fallback = "ByteFallback" in tokenizer.decoder_steps
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # Decoders strip the first token's leading space, so each token is decoded after the one before it.
        self._previous = next(([i] for i in reversed(prompt_ids) if self._spelling(i) is not None), [])
        self._waiting: list[int] = []

    def push(self, token_id: int) -> str:
        spelling = self._spelling(token_id)
        if spelling is None:
            return ""
        if self._byte_level:
            return self._utf8.decode(_byte_level_bytes(spelling))
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(spelling)):
            byte = int(match[1], 16)
            if self._previous or byte >= 0x80:
                self._previous = [token_id]
                return self._utf8.decode(bytes([byte]))
        self._waiting.append(token_id)
        text = self._decode_waiting()
        bytes_are_hidden = not self._tokenizer.decoder_steps
        may_be_cut = not text or text.endswith("\ufffd")
        if bytes_are_hidden and may_be_cut and len(self._waiting) < _MAX_WAITING_TOKENS:
            return ""
        self._previous, self._waiting = self._waiting, []
        return self._utf8.decode(b"", final=True) + text

    def flush(self) -> str:
        """Returns the text that was still held back, with U+FFFD if the reply stops inside a character."""
        text = self._decode_waiting() if self._waiting else ""
        self._waiting = []
        return self._utf8.decode(b"", final=True) + text

    def _spelling(self, token_id: int) -> str | None:
        return None if token_id in self._tokenizer.special_ids else self._tokenizer.token(token_id)

    def _decode_waiting(self) -> str:
        before = self._tokenizer.decode(self._previous)
        return self._tokenizer.decode(self._previous + self._waiting)[len(before) :]


def _byte_level_bytes(spelling: str) -> bytes:
    try:
        return bytes(_BYTE_OF[character] for character in spelling)
    except KeyError:  # an added token, spelt as plain text
        return spelling.encode()


def token_bytes(tokenizer: Tokenizer, token_id: int) -> bytes:
    """Returns the bytes of a single token, with its leading space."""
    spelling = tokenizer.token(token_id)
    if spelling is None or token_id in tokenizer.special_ids:
        return (spelling or f"(id {token_id})").encode()
    if tokenizer.decoder_steps == ("ByteLevel",):
        return _byte_level_bytes(spelling)
    if "ByteFallback" in tokenizer.decoder_steps and (match := _BYTE_TOKEN.fullmatch(spelling)):
        return bytes([int(match[1], 16)])
    return (spelling.replace("▁", " ") if "▁" in spelling else tokenizer.decode([token_id]) or spelling).encode()


def token_text(tokenizer: Tokenizer, token_id: int) -> str:
    """Returns a single token as text to show, with part of a character written as \\xNN."""
    return token_bytes(tokenizer, token_id).decode(errors="backslashreplace")
