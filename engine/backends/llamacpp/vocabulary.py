"""Writes a model's tokenizer into a GGUF file, so that other programs can run the file too."""

import json
import re
from typing import Any

from tokenpace.engine.text.tokenizer import Tokenizer

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# Each text in tokenizer.json's pre-tokenizer marks one of llama.cpp's ways of splitting. The first that fits wins.
_SPLITTERS = (("Digits", "smollm"), (r"\\p{Lu}", "tekken"), (r"\\p{N}{1,3}", "llama-bpe"), (r"\\p{N}|", "qwen2"))


def add_tokenizer(writer: Any, tokenizer: Tokenizer | None, size: int, ends: list[int]) -> None:
    """Adds the tokenizer, unless GGUF lacks its kind. Tokenpace itself reads the original beside the file."""
    described = json.loads(tokenizer.as_json() or "{}") if tokenizer else {}
    model = described.get("model", {})
    byte_level = tokenizer is not None and tokenizer.decoder_steps == ("ByteLevel",)
    if tokenizer is None or model.get("type") != "BPE" or not (byte_level or model.get("byte_fallback")):
        writer.add_tokenizer_model("none")
        return
    spellings = [tokenizer.token(token) for token in range(size)]
    added = {token["id"]: _CONTROL if token["special"] else _USER_DEFINED for token in described["added_tokens"]}
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    if byte_level:
        splitter = json.dumps(described["pre_tokenizer"])
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(next((name for sign, name in _SPLITTERS if sign in splitter), "gpt-2"))
        writer.add_token_merges([" ".join(merge) for merge in merges])
    else:
        ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
        added |= {n: _BYTE for n, spelling in enumerate(spellings) if _BYTE_TOKEN.fullmatch(spelling or "")}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(spelling or "", len(merges))) for spelling in spellings])
        writer.add_add_space_prefix(str(tokenizer.token(tokenizer.encode("a", False)[0])).startswith("▁"))
        if (unknown := tokenizer.named_id("unk_token")) is not None:
            added[unknown] = _UNKNOWN
            writer.add_unk_token_id(unknown)
    writer.add_token_list([spelling or f"[PAD{token}]" for token, spelling in enumerate(spellings)])
    writer.add_token_types([added.get(n, _NORMAL) if spelling else _UNUSED for n, spelling in enumerate(spellings)])
    _add_special_tokens(writer, tokenizer, ends)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _add_special_tokens(writer: Any, tokenizer: Tokenizer, configured_ends: list[int]) -> None:
    start, end = tokenizer.named_id("bos_token"), tokenizer.named_id("eos_token")
    ends = [token for token in dict.fromkeys([end, *configured_ends]) if token is not None]
    adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, token in zip(adders, ends, strict=False):
        add(token)
    if start is not None:
        writer.add_bos_token_id(start)
    writer.add_add_bos_token(tokenizer.encode("a", add_special_tokens=True)[0] == start)
