"""A picture for a vision model: checked once, when it is made, and then known by its digest."""

import base64
import binascii
import hashlib
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import unquote

from pydantic_core import core_schema

from tokenpace.engine.core import image_files
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.image_files import IMAGE_LIMITS, ImageLimits

if TYPE_CHECKING:
    import PIL.Image

MAX_IMAGES = IMAGE_LIMITS.pictures

_URL = re.compile(r"\s*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
NOT_FETCHED = "Tokenpace fetches no URL. Send the picture itself, as a data URL: data:image/png;base64,…"


class Image:
    """Made from a file's path, its bytes, a data URL or a PIL image. `data` is a JPEG or PNG file without metadata.

    A record's field takes an Image, a Path, bytes or a data URL, but no path as text: JSON can never name a file."""

    data: bytes
    digest: str
    media_type: str
    width: int
    height: int

    def __init__(
        self, source: "str | os.PathLike[str] | bytes | PIL.Image.Image", limits: ImageLimits = IMAGE_LIMITS
    ) -> None:
        if isinstance(source, str) and is_url(source):
            source = _payload(source, limits)
        if isinstance(source, str | os.PathLike):
            data = _from_file(Path(source).expanduser(), limits)
        elif isinstance(source, bytes):
            data = image_files.cleaned(source, limits)
        else:
            data = image_files.encoded(source, limits)
        self._hold(data)

    @classmethod
    def from_url(cls, url: str, limits: ImageLimits = IMAGE_LIMITS) -> Self:
        """Reads a data URL. Use this for untrusted text, which must never be taken for a path."""
        return cls(_payload(url, limits), limits)

    @classmethod
    def restore(cls, data: bytes) -> Self:
        """Rebuilds a stored image from its `data`, reading only the header."""
        image = cls.__new__(cls)
        image._hold(data)
        return image

    def _hold(self, data: bytes) -> None:
        self.media_type, self.width, self.height = image_files.header(data)
        self.data, self.digest = data, hashlib.sha256(data).hexdigest()

    def pil(self) -> "PIL.Image.Image":
        """Decodes the picture, upright and in RGB."""
        return image_files.pixels(self.data)

    def data_url(self) -> str:
        """Returns a data URL of the upright picture, since other programs may ignore EXIF orientation."""
        return self._url(image_files.upright(self.data))

    def thumbnail_url(self, side: int) -> str:
        return f"data:image/jpeg;base64,{base64.b64encode(image_files.thumbnail(self.data, side)).decode()}"

    def _url(self, data: bytes) -> str:
        return f"data:{self.media_type};base64,{base64.b64encode(data).decode()}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image) and other.digest == self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Image({self.width}x{self.height}, {self.digest[:16]})"

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> core_schema.CoreSchema:
        as_json = core_schema.plain_serializer_function_ser_schema(cls._serialized, info_arg=True)
        return core_schema.no_info_plain_validator_function(
            cls._validated, serialization=as_json, json_schema_input_schema=core_schema.any_schema()
        )

    def _serialized(self, info: core_schema.SerializationInfo) -> Any:
        """With `context={"images": found}`, the JSON only names the picture, and `found` gets it by its digest."""
        if not info.mode_is_json():
            return self
        named = {"digest": self.digest, "width": self.width, "height": self.height}
        if (found := (info.context or {}).get("images")) is None:
            return {**named, "url": self._url(self.data)}
        found[self.digest] = self
        return named

    @classmethod
    def _validated(cls, value: Any) -> "Image":
        if isinstance(value, Image):
            return value
        if isinstance(value, dict) and isinstance(value.get("url"), str):
            return cls.restore(_payload(value["url"], IMAGE_LIMITS))
        if isinstance(value, str) and is_url(value):
            return cls.from_url(value)
        if isinstance(value, bytes | os.PathLike) or image_files.is_pil(value):
            return cls(value)
        raise InputError('A picture is a data URL, or in Python an Image("photo.jpg").')


def is_url(text: str) -> bool:
    return _is_data_url(text) or bool(_URL.match(text))


def _is_data_url(text: str) -> bool:
    return text[:64].lstrip().lower().startswith("data:")


def _payload(url: str, limits: ImageLimits) -> bytes:
    head, _, body = url.partition(",")
    if not _is_data_url(head):
        raise InputError(NOT_FETCHED)
    body = "".join(unquote(body).split()).rstrip("=")
    limits.check_bytes(len(body) * 3 // 4)
    try:
        return base64.b64decode(body.replace("-", "+").replace("_", "/") + "=" * (-len(body) % 4), validate=True)
    except (binascii.Error, ValueError):
        raise InputError("The picture's data URL is not valid base64. Write it as data:image/png;base64,…") from None


def _from_file(path: Path, limits: ImageLimits) -> bytes:
    try:
        limits.check_bytes(path.stat().st_size)
        with path.open("rb") as file:
            return image_files.cleaned(file.read(limits.bytes + 1), limits)  # a pipe has no size
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the picture {str(path)[:200]}: {getattr(error, 'strerror', error)}.") from None
