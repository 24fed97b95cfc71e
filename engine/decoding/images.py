"""A loaded model's means of seeing, and the pictures that it has seen lately."""

from functools import partial
from typing import TYPE_CHECKING

from tokenpace.engine.core.images import Image
from tokenpace.engine.text.image_tokens import ImageTokens, PreparedImage

if TYPE_CHECKING:
    from tokenpace.engine.backends.image_processor import ImageProcessor

KEPT_IMAGE_BYTES = 128 * 2**20  # the newest picture is kept however large it is


class ImageCache:
    """A chat about a picture encodes it once, also where the prompt has to be read again."""

    def __init__(self, processor: "ImageProcessor") -> None:
        self._processor = processor
        self._kept: dict[tuple[str, str], PreparedImage] = {}  # least recently used first

    def for_request(self, reuse_key: str | None) -> ImageTokens:
        """As with a prompt's start, only requests with the same key share, and None shares nothing."""
        prepare = self._processor.prepare if reuse_key is None else partial(self._prepare, reuse_key)
        return ImageTokens(self._processor.marker, self._processor.token_id, prepare)

    def _prepare(self, reuse_key: str, image: Image) -> PreparedImage:
        key = reuse_key, image.digest
        self._kept[key] = prepared = self._kept.pop(key, None) or self._processor.prepare(image)
        while len(self._kept) > 1 and sum(kept.size_bytes for kept in self._kept.values()) > KEPT_IMAGE_BYTES:
            del self._kept[next(iter(self._kept))]
        return prepared
