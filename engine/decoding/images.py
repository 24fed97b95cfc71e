"""Prepares pictures for a loaded model, and caches the most recent ones."""

import logging
from functools import cached_property, partial
from typing import TYPE_CHECKING

from tokenpace.engine.backends.architectures import NOT_ON_THIS_RUNTIME, why_no_images
from tokenpace.engine.backends.provider import ReadyModel
from tokenpace.engine.core.errors import InputError, brief
from tokenpace.engine.core.images import Image
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.models.hub import folder_of
from tokenpace.engine.text.image_tokens import ImageTokens, PreparedImage
from tokenpace.engine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenpace.engine.backends.image_processor import ImageProcessor

log = logging.getLogger(__name__)

KEPT_IMAGE_BYTES = 128 * 2**20  # the newest picture is kept however large it is


class ImageCache:
    """Keeps prepared pictures, so that a chat encodes each only once, even if its prompt is read again."""

    def __init__(self, ready: ReadyModel, tokenizer: Tokenizer, backend_takes_images: bool) -> None:
        self._name, self._tokenizer = ready.files.target, tokenizer
        self._folders = ready.files.folder, folder_of(ready.source), ready.tokenizer_folder
        self._why_not = why_no_images(ready.source.config) or (None if backend_takes_images else NOT_ON_THIS_RUNTIME)
        self._kept: dict[tuple[str, str], PreparedImage] = {}  # least recently used first
        self._delays: list[str] = []

    def for_request(self, reuse_key: str | None) -> ImageTokens:
        """Returns a request's picture preprocessor. Only requests with the same reuse key share cached pictures."""
        prepare = self._processor.prepare if reuse_key is None else partial(self._prepare, reuse_key)
        return ImageTokens(self._processor.marker, self._processor.token_id, prepare)

    def take_delays(self) -> list[str]:
        delays, self._delays = self._delays, []
        return delays

    @cached_property
    def _processor(self) -> "ImageProcessor":
        if self._why_not:
            raise InputError(f"{self._name} {self._why_not}")
        from tokenpace.engine.backends.image_processor import ImageProcessor

        try:
            processor = ImageProcessor(self._folders, self._tokenizer)
        except (OSError, ValueError) as error:
            log.info("%s has no usable image processor", self._name, exc_info=True)
            raise InputError(f"{self._name} cannot read pictures: {brief(error)}. Download it again.") from error
        loaded = "This run includes loading what the model needs to see pictures."
        self._delays.append(Notice(loaded, "image_processor_loaded", severity="info"))
        return processor

    def _prepare(self, reuse_key: str, image: Image) -> PreparedImage:
        key = reuse_key, image.digest
        self._kept[key] = prepared = self._kept.pop(key, None) or self._processor.prepare(image)
        while len(self._kept) > 1 and sum(kept.size_bytes for kept in self._kept.values()) > KEPT_IMAGE_BYTES:
            del self._kept[next(iter(self._kept))]
        return prepared
