"""Repairs the tokenizer of a stored conversion that was saved through transformers' `AutoTokenizer`.

That class replaces the pipeline in tokenizer.json with its own, so such a conversion tokenises some texts differently.
"""

import json
import logging
import re
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenpace.engine.core.errors import Cancelled, TokenpaceError
from tokenpace.engine.core.files import read_json, write_atomically
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.models.hub import snapshot_folder
from tokenpace.engine.models.store import MANIFEST, ModelStore
from tokenpace.engine.text.tokenizer import (
    CONFIG,
    PIPELINE,
    TEMPLATE,
    runs_own_code,
    save_tokenizer,
    was_saved_verbatim,
)

log = logging.getLogger(__name__)

Download = Callable[[str, str, list[str]], None]
"""Fetches files, given a Hub model's name, its revision and the files' names."""

_SMALLEST_TELLING_VOCABULARY = 10_000
# The pre-tokenizer regex of Llama 3, Granite 4 and other descendants of cl100k.
_THREE_DIGITS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class TokenizerRepair:
    def __init__(self, store: ModelStore, trust_remote_code: bool) -> None:
        self._store = store
        self._trust_remote_code = trust_remote_code
        self._lock = threading.Lock()
        self._rebuilt: dict[Path, Path] = {}  # so that the Hub is tried once, and not for each request

    def repair(self, folder: Path, download: Download | None = None) -> tuple[Path, list[Notice]]:
        """Returns the folder to read the tokenizer from, and a warning if it may not be the model's own.

        A conversion in the writable store is repaired in place. Any other is left alone, and gets a repaired copy.
        """
        if not self._is_suspect(folder):
            return folder, []
        manifest = read_json(folder / MANIFEST)
        model, revision = str(manifest.get("model")), str(manifest.get("revision"))
        copy = self._store.tokenizer_copy(model, revision)
        with self._lock:
            if was_saved_verbatim(copy):
                return self._keep(copy, folder, copy), []
            if original := self._original(model, revision, folder, None if folder in self._rebuilt else download):
                return self._keep(original, folder, copy), []
            if folder not in self._rebuilt:
                self._rebuilt[folder] = _rebuild(folder, copy.with_name(f"{copy.name}-rebuilt"))
        warning = (
            f"This conversion was saved with an altered tokenizer, and {model}'s own could not be fetched. It was "
            "rebuilt from its vocabulary, and may split some texts differently. Start Tokenpace once with a network."
        )
        return self._rebuilt[folder], [Notice(warning, "tokenizer_rebuilt", severity="serious")]

    def repair_stored(self, model: str) -> None:
        """Repairs every conversion of a model. Call it before the model's download is deleted."""
        for conversion, folder in self._store.entries():
            if conversion.model == model:
                self.repair(folder)

    def _is_suspect(self, folder: Path) -> bool:
        saved_by_us = (folder / MANIFEST).is_file() and (folder / PIPELINE).is_file()
        return saved_by_us and not was_saved_verbatim(folder) and not runs_own_code(folder, self._trust_remote_code)

    def _original(self, model: str, revision: str, damaged: Path, download: Download | None) -> Path | None:
        on_hub = not Path(model).is_absolute()
        own = snapshot_folder(model, revision) if on_hub else Path(model)
        if repaired := next(filter(was_saved_verbatim, self._store.folders_of(model, revision)), None):
            return repaired
        if on_hub and download and not (own / PIPELINE).is_file():
            try:
                download(model, revision, [CONFIG, PIPELINE])
            except Cancelled:
                raise
            except TokenpaceError:
                log.info("The tokenizer of %s could not be fetched", model, exc_info=True)
        # A local folder may hold another model since the conversion, so its vocabulary is compared.
        return own if (own / PIPELINE).is_file() and (on_hub or _vocabulary(own) <= _vocabulary(damaged)) else None

    def _keep(self, original: Path, damaged: Path, copy: Path) -> Path:
        """Saves the original tokenizer with the conversion, so that it outlives the download."""
        for place in [damaged, copy] if damaged.parent == self._store.folder else [copy]:
            try:
                if place != original:
                    save_tokenizer(original, place, fill_from=damaged)
                    log.info("The model's own tokenizer, from %s, was saved in %s", original, place)
                return place
            except OSError:
                log.info("The tokenizer could not be saved in %s", place, exc_info=True)
        return original


def _vocabulary(folder: Path) -> set[str]:
    vocabulary = read_json(folder / PIPELINE)["model"]["vocab"]
    return set(vocabulary) if isinstance(vocabulary, dict) else {token for token, _ in vocabulary}


def _rebuild(damaged: Path, place: Path) -> Path:
    try:
        write_atomically(place / PIPELINE, json.dumps(with_likely_pipeline(read_json(damaged / PIPELINE))))
        for name in (CONFIG, TEMPLATE):
            if (damaged / name).is_file():
                shutil.copyfile(damaged / name, place / name)
    except OSError:
        log.info("The tokenizer could not be rebuilt in %s", place, exc_info=True)
        return damaged
    return place


def with_likely_pipeline(saved: dict[str, Any]) -> dict[str, Any]:
    """Infers a byte-level tokenizer's pre-tokenizer from its vocabulary, in which no token spans a split point."""
    vocabulary, splitter = saved["model"]["vocab"], (saved.get("pre_tokenizer") or {}).get("type")
    if splitter not in ("ByteLevel", "Metaspace") or "Ġ" not in vocabulary or "▁" in vocabulary:
        return saved
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    steps = [saved["pre_tokenizer"] if splitter == "ByteLevel" else byte_level]
    numbers = [token for token in vocabulary if re.fullmatch(r"Ġ?[0-9]+", token)]
    if len(vocabulary) >= _SMALLEST_TELLING_VOCABULARY and not any(token[0] == "Ġ" for token in numbers):
        longest = max(map(len, numbers), default=0)
        if longest == 1:
            steps = [{"type": "Digits", "individual_digits": True}, *steps]
        elif longest == 3:
            split = {"type": "Split", "pattern": {"Regex": _THREE_DIGITS}, "behavior": "Isolated", "invert": False}
            steps = [split, byte_level | {"use_regex": False}]
    return saved | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}, "decoder": byte_level}
