"""Counts a prompt's tokens without loading its model, waiting for the device or using the network."""

import logging
import threading
from functools import lru_cache

from tokenpace.engine.backends.architectures import is_multimodal
from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.core.request import PromptSize, Request
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import Target
from tokenpace.engine.decoding.preparation import resolve_requests
from tokenpace.engine.models.hub import folder_of
from tokenpace.engine.models.loading import read_tokenizer
from tokenpace.engine.models.placement import choose
from tokenpace.engine.models.placer import Placer
from tokenpace.engine.presets import Presets
from tokenpace.engine.text.prompt import PromptBuilder
from tokenpace.engine.text.tokenizer import Tokenizer, has_tokenizer

log = logging.getLogger(__name__)
_KEPT_TOKENIZERS = 4  # a comparison counts tokens for up to this many targets


class TokenCounter:
    """Counts prompt tokens. It caches recent tokenizers, since loading one takes far longer than counting."""

    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self._lock = threading.Lock()
        self._read = lru_cache(_KEPT_TOKENIZERS)(lambda place, revision, trusted: read_tokenizer(place, trusted))

    def count(self, job: Job, request: Request, presets: Presets) -> PromptSize:
        target = Target.parse(request.target)
        if target.remote or target.task is not None:
            return PromptSize.guess(request)
        library, preset, context_length = self._placer.offline_library, presets.model(target.model), None
        try:
            source = library.find(preset.model)
            context_length = source.context_length
            chosen = choose(target, self._placer.options(source, presets)).target
            tokenizer = self._tokenizer(job, source, chosen, request.tokenizer or preset.tokenizer)
        except TokenpaceError:
            log.debug("The tokenizer of %s is not on this machine", target, exc_info=True)
            tokenizer = None
        if tokenizer is None:
            return PromptSize.guess(request, context_length)
        (resolved,) = resolve_requests([request], presets)
        builder = PromptBuilder(tokenizer, None, 0, is_multimodal(source.config))
        ids = builder.build(request, resolved.jinja(tokenizer), 0).ids
        pictures = len(request.all_images)
        return PromptSize(len(ids) + pictures * PromptSize.PICTURE_TOKENS, context_length, bool(pictures))

    def _tokenizer(self, job: Job, source: Source, target: Target, named: str | None) -> Tokenizer | None:
        library, place = self._placer.offline_library, folder_of(source)
        if library.is_stored(source, target):
            place = library.prepare(job, source, target, named).tokenizer_folder
        elif named or not has_tokenizer(place):
            return None
        with self._lock:
            return self._read(place, source.revision, library.trust_remote_code)
