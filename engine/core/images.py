"""Pictures for vision models. Each is checked and stripped of its metadata once, and is then known by its digest."""

import base64
import hashlib
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self
from urllib.parse import unquote

from pydantic_core import core_schema

from tokenpace.engine.core.errors import InputError

if TYPE_CHECKING:
    import PIL.Image

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
ORIENTATION = 0x0112  # the EXIF tag; from 5 on, width and height change places
_URL = re.compile(r"\s*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_JPEG_END = 0xD9
_JPEG_METADATA = {*range(0xE1, 0xEE), 0xEF, 0xFE}  # E0 and EE say how the colours are coded


class ImageLimits(NamedTuple):
    bytes: int = 20_000_000
    pixels: int = 64_000_000
    pictures: int = 64
    """The most pictures in one request, counting its earlier turns."""

    @property
    def data_url_bytes(self) -> int:
        return self.bytes * 4 // 3

    def check_count(self, pictures: int) -> None:
        if pictures > self.pictures:
            raise InputError(
                f"There are {pictures:,} pictures, with any earlier turns; the limit is {self.pictures:,}. "
                "Send fewer, or start a new chat.",
                "too_many_pictures",
                field="images",
            )

    def check_bytes(self, size: int) -> None:
        if size > self.bytes:
            raise InputError(f"The picture has {size:,} bytes; the limit is {self.bytes:,}. Send a smaller one.")

    def check_pixels(self, width: int, height: int) -> None:
        if width * height > self.pixels:
            raise self.too_many_pixels(f"has {width:,} by {height:,} pixels")

    def too_many_pixels(self, problem: str) -> InputError:
        return InputError(f"The picture {problem}; the limit is {self.pixels:,} pixels in all. Scale it down.")


IMAGE_LIMITS = ImageLimits()


class Image:
    """A picture, made from a file's path, its bytes, a data URL or a PIL image.

    A pydantic field takes an Image, a Path, bytes or a data URL, but no path as a str, so JSON cannot name a file."""

    data: bytes
    """A JPEG or PNG file without metadata."""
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
            data = _cleaned(source, limits)
        else:
            data = _encoded(source, limits)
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
        self.data, self.digest = data, hashlib.sha256(data).hexdigest()
        with _opened(data, formats=("JPEG", "PNG")) as picture:
            is_png = picture.format == "PNG"  # a stored PNG is upright already, and reading its EXIF would decode it
            self.media_type = "image/png" if is_png else "image/jpeg"
            self._orientation = 1 if is_png else _orientation(picture)
            self.width, self.height = picture.size[::-1] if self._orientation >= 5 else picture.size

    def pil(self) -> "PIL.Image.Image":
        """Decodes the picture, upright and in RGB."""
        with _opened(self.data) as picture:
            return _plain(picture)

    def data_url(self) -> str:
        """Returns a data URL of the upright picture, since other programs may ignore EXIF orientation."""
        upright = self.data if self._orientation == 1 else _saved(self.pil(), "JPEG", quality=95)
        return _data_url(self.media_type, upright)

    def thumbnail_url(self, side: int) -> str:
        with _opened(self.data) as picture:
            picture.draft("RGB", (side, side))  # a JPEG is then decoded small
            small = _plain(picture)
        small.thumbnail((side, side))
        return _data_url("image/jpeg", _saved(small, "JPEG", quality=80))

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
        """With `context={"images": found}`, the JSON has no picture data, and the picture is put in `found[digest]`."""
        if not info.mode_is_json():
            return self
        named = {"digest": self.digest, "width": self.width, "height": self.height}
        if (found := (info.context or {}).get("images")) is None:
            return {**named, "url": _data_url(self.media_type, self.data)}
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
        if isinstance(value, bytes | os.PathLike) or _is_pil(value):
            return cls(value)
        raise InputError('A picture is a data URL, or in Python an Image("photo.jpg").')


def is_url(text: str) -> bool:
    return _is_data_url(text) or bool(_URL.match(text))


def _data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def _is_data_url(text: str) -> bool:
    return text[:64].lstrip().lower().startswith("data:")


def _payload(url: str, limits: ImageLimits) -> bytes:
    """Returns the bytes of a data URL."""
    head, _, body = url.partition(",")
    if not _is_data_url(head):
        raise InputError("Tokenpace fetches no URL. Send the picture itself, as a data URL: data:image/png;base64,…")
    body = "".join(unquote(body).split()).rstrip("=")
    limits.check_bytes(len(body) * 3 // 4)
    try:
        return base64.b64decode(body.replace("-", "+").replace("_", "/") + "=" * (-len(body) % 4), validate=True)
    except ValueError:
        raise InputError("The picture's data URL is not valid base64. Write it as data:image/png;base64,…") from None


def _from_file(path: Path, limits: ImageLimits) -> bytes:
    try:
        limits.check_bytes(path.stat().st_size)
        with path.open("rb") as file:
            return _cleaned(file.read(limits.bytes + 1), limits)  # a pipe has no size
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the picture {str(path)[:200]}: {getattr(error, 'strerror', error)}.") from None


def _is_pil(value: object) -> bool:
    import PIL.Image

    return isinstance(value, PIL.Image.Image)


@contextmanager
def _opened(
    data: bytes, limits: ImageLimits = IMAGE_LIMITS, formats: tuple[str, ...] = FORMATS
) -> Iterator["PIL.Image.Image"]:
    """Opens a picture and checks it against the limits, without decoding it."""
    import PIL.Image

    limits.check_bytes(len(data))
    try:
        with PIL.Image.open(io.BytesIO(data), formats=formats) as picture:
            limits.check_pixels(*picture.size)
            yield picture
    except InputError:
        raise
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise limits.too_many_pixels("is too large") from None
    except PIL.UnidentifiedImageError:
        raise InputError("That is no picture that Tokenpace reads: JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF.") from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise InputError(f"The picture is damaged ({error}). Save it again.") from None


def _cleaned(data: bytes, limits: ImageLimits) -> bytes:
    """Strips a picture's metadata. A JPEG is not compressed again, so it loses nothing and does not grow."""
    with _opened(data, limits) as picture:
        picture.load()
        if picture.format not in ("JPEG", "MPO") or picture.mode == "CMYK":
            return _encoded(picture, limits)
        return b"".join([data[:2], _orientation_segment(_orientation(picture)), *_jpeg_parts(data), b"\xff\xd9"])


def _encoded(picture: "PIL.Image.Image", limits: ImageLimits) -> bytes:
    """Encodes a picture as PNG, or as JPEG if only that fits the size limit."""
    if not _is_pil(picture):
        raise InputError("A picture is made from a file's path, its bytes, a data URL or a PIL image.")
    limits.check_pixels(*picture.size)
    plain = _plain(picture)
    if len(data := _saved(plain, "PNG", compress_level=3)) > limits.bytes:
        data = _saved(plain, "JPEG", quality=90)
    limits.check_bytes(len(data))
    return data


def _plain(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    """Returns the first frame, upright and in RGB, with white behind any transparency."""
    import PIL.Image

    turn = PIL.Image.Transpose
    turns = {2: turn.FLIP_LEFT_RIGHT, 3: turn.ROTATE_180, 4: turn.FLIP_TOP_BOTTOM, 5: turn.TRANSPOSE}
    turns |= {6: turn.ROTATE_270, 7: turn.TRANSVERSE, 8: turn.ROTATE_90}
    picture.load()
    if (orientation := _orientation(picture)) in turns:
        picture = picture.transpose(turns[orientation])
    if picture.mode[0] in "IF":  # 16- and 32-bit pixels, which Pillow would clip at 255
        deep, picture = picture.mode.startswith("I;16"), picture.convert("F")
        brightest = 65535 if deep else picture.getextrema()[1] or 1
        picture = picture.point(lambda value: value * (255 / brightest) + 0.5)  # type: ignore[operator]
    elif picture.has_transparency_data:
        picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    plain = picture.convert("RGB")
    plain.info = {}
    return plain


def _saved(picture: "PIL.Image.Image", kind: str, **options: int) -> bytes:
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def _orientation(picture: "PIL.Image.Image") -> int:
    value = picture.getexif().get(ORIENTATION, 1)
    return int(value) if value in range(1, 9) else 1


def _orientation_segment(orientation: int) -> bytes:
    import PIL.Image

    if orientation == 1:
        return b""
    exif = PIL.Image.Exif()
    exif[ORIENTATION] = orientation
    body = exif.tobytes()
    return b"\xff\xe1" + (len(body) + 2).to_bytes(2) + body


def _jpeg_parts(data: bytes) -> Iterator[bytes]:
    """Yields a JPEG's segments, without metadata or trailing data such as a phone's video."""
    at = 2
    while marker := _JPEG_MARKER.search(data, at):
        yield data[at : marker.start()]
        if marker[0][1] == _JPEG_END:
            return
        at = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        if marker[0][1] not in _JPEG_METADATA:
            yield data[marker.start() : at]
    yield data[at:]
