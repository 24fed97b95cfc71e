"""Loads sentence encoders for classifiers and for embeddings, and keeps the last few in memory."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field, field_validator

from tokenpace.engine.backends.openvino.encoder import read_encoder_config
from tokenpace.engine.core.errors import ContextLengthError, InputError
from tokenpace.engine.core.events import Embedded
from tokenpace.engine.core.request import TargetText
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.validation import Text, Validated, one_as_tuple
from tokenpace.engine.models.placer import Placer

if TYPE_CHECKING:
    from tokenpace.engine.backends.openvino.encoder import Encoder

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MAX_TEXTS = 2048
MAX_TEXT_CHARACTERS = 200_000
_KEPT_ENCODERS = 3


class EmbeddingRequest(Validated):
    """Texts for a sentence encoder to turn into vectors."""

    target: TargetText = DEFAULT_ENCODER
    texts: tuple[Annotated[Text, Field(max_length=MAX_TEXT_CHARACTERS)], ...] = Field(
        min_length=1, max_length=MAX_TEXTS
    )
    prompt_name: Text | None = None
    """The name of one of the encoder's own prefixes, such as "query". By default the encoder's config chooses."""

    _one_or_several = field_validator("texts", mode="before")(one_as_tuple)


class Encoders:
    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self._loaded: dict[Path, Encoder] = {}
        """The encoders by their conversion's folder, with the most recently loaded last."""
        self._folders: dict[str, Path] = {}
        """Each target's folder, since looking a model up takes longer than encoding a sentence."""
        self._lock = threading.Lock()

    def open(self, job: Job, target: str) -> "Encoder":
        """Returns the encoder, after downloading, converting and loading it if need be."""
        if (known := self._folders.get(target)) and known.is_dir() and (encoder := self._loaded.get(known)):
            return encoder
        from tokenpace.engine.backends.openvino.encoder import Encoder

        parsed = Target.parse(target)
        if parsed.remote or parsed.task or not self._placer.source_of(parsed.model).is_encoder:
            raise InputError(
                f"{target} is not a sentence encoder. Name one, such as {DEFAULT_ENCODER}.", field="target"
            )
        ready = self._placer.place(job, target).ready
        folder = self._folders[target] = ready.files.folder
        with self._lock:
            if folder not in self._loaded:
                config = read_encoder_config(ready.source.name, folder)
                self._loaded = dict(list(self._loaded.items())[1 - _KEPT_ENCODERS :])
                self._loaded[folder] = Encoder(folder, config, ready.source.revision)
            return self._loaded[folder]

    def embed(self, job: Job, request: EmbeddingRequest) -> Embedded:
        encoder = self.open(job, request.target)
        config, name = encoder.config, request.prompt_name
        if name is not None and name not in config.prompts:
            known = f"It has {', '.join(config.prompts)}." if config.prompts else "It has none: leave it out."
            raise InputError(f"This encoder has no prefix named {name[:40]!r}. {known}", field="prompt_name")
        tokens = []
        for number, text in enumerate(request.texts, 1):
            first, *rest = encoder.windows((config.default_prompt if name is None else config.prompts[name]) + text)
            if rest:
                raise ContextLengthError(
                    f"Text {number} is longer than the {config.max_tokens:,} tokens that this encoder reads. Split it.",
                    field="texts",
                )
            tokens.append([first])
        return Embedded(encode_all(job, encoder, tokens).tolist(), sum(len(ids) for (ids,) in tokens))

    def close(self) -> None:
        self._loaded = {}


def encode_all(job: Job, encoder: "Encoder", texts: Sequence[Sequence[Sequence[int]]]) -> np.ndarray:
    """Returns a vector for each text, which is given as its windows of tokens."""
    vectors = []
    for windows in texts:
        job.check_cancelled()
        vectors.append(encoder.encode(windows))
    return np.stack(vectors)
