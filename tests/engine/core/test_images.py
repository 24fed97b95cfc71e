import base64
import io
import pickle
import random

import PIL.Image
import PIL.ImageOps
import pytest

from tests.support.pictures import data_url, saved, square
from tokenpace import Image, InputError, Message, Request
from tokenpace.engine.core.images import ImageLimits

NOISE = PIL.Image.frombytes("RGB", (48, 32), random.Random(0).randbytes(48 * 32 * 3))


def from_a_phone(orientation, kind="JPEG", **options):
    exif = PIL.Image.Exif()
    exif[0x0112], exif[0x010F] = orientation, "SecretPhone"
    exif.get_ifd(0x8825)[18] = "SecretPlace"
    return saved(NOISE, kind, exif=exif, **options)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("kind", "options"), [("JPEG", {}), ("JPEG", {"progressive": True}), ("WEBP", {}), ("PNG", {})]
)
def test_a_phones_picture_is_upright_loses_no_pixel_and_keeps_no_metadata(orientation, kind, options):
    file = from_a_phone(orientation, kind, comment=b"SecretNote", **options) + b"SecretFilm"
    expected = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(file)))
    image = Image(file)
    assert image.pil().tobytes() == expected.tobytes()
    assert (image.width, image.height) == expected.size
    assert b"SecretPlace" in file and b"Secret" not in image.data
    assert Image(image.data) == image
    sent = PIL.Image.open(io.BytesIO(base64.b64decode(image.data_url().partition(",")[2])))
    assert sent.size == expected.size and not sent.getexif()


@pytest.mark.parametrize(
    ("mode", "value", "kind", "options", "colour"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", {}, (255, 255, 255)),
        ("LA", (0, 255), "PNG", {}, (0, 0, 0)),
        ("P", 0, "GIF", {"transparency": 0}, (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "JPEG", {}, (255, 0, 0)),
        ("I;16", 128 * 257, "PNG", {}, (128, 128, 128)),
        ("I;16B", 128 * 257, "TIFF", {}, (128, 128, 128)),
        ("F", 0.5, "TIFF", {}, (255, 255, 255)),
        ("1", 1, "BMP", {}, (255, 255, 255)),
        ("L", 128, "JPEG", {}, (128, 128, 128)),
        ("RGB", "red", "GIF", {"save_all": True, "append_images": [PIL.Image.new("RGB", (8, 8))]}, (255, 0, 0)),
    ],
)
def test_every_kind_of_file_reads_as_it_looks(mode, value, kind, options, colour):
    assert Image(saved(PIL.Image.new(mode, (8, 8), value), kind, **options)).pil().getpixel((3, 3)) == colour


def test_every_source_gives_the_same_picture(tmp_path):
    (path := tmp_path / "red.png").write_bytes(square())
    sources = [path, str(path), square(), data_url(square()), PIL.Image.new("RGB", (32, 32), "red")]
    assert {Image(source) for source in sources} == {pickle.loads(pickle.dumps(Image(path)))}
    assert Image(square("blue")) != Image(path)


def test_json_holds_a_picture_whole_or_by_name_and_is_unchanged_without_one():
    image = Image(from_a_phone(6))
    request = Request(prompt="", images=[image])
    assert Request.model_validate_json(request.model_dump_json()).conversation()[0].images == (image,)
    named = request.model_dump(mode="json", context={"images": (found := {})})["images"]
    assert named == [{"digest": image.digest, "width": 32, "height": 48}] and found == {image.digest: image}
    assert Message(role="user", content="Hi").model_dump_json() == '{"role":"user","content":"Hi"}'
    assert "images" not in Request(prompt="Hi").model_dump()


def test_text_in_a_record_never_names_a_file(tmp_path):
    (path := tmp_path / "red.png").write_bytes(square())
    for text in (str(path), path.as_uri(), {"url": str(path)}):
        with pytest.raises(InputError, match="data URL"):
            Message(role="user", content="", images=[text])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "no picture"),
        (b"<svg/>", "no picture"),
        (saved(NOISE)[:-200], "damaged"),
        (saved(NOISE, "JPEG")[:-200], "damaged"),
        (square(size=(100, 101))[:60], "100 by 101 pixels; the limit is 10,000"),
        (bytes(9000), "9,000 bytes; the limit is 8,000"),
        ("data:image/png;base64,a$b", "base64"),
        ("https://example.invalid/a.png", "fetches no URL"),
        ("missing.png", "missing.png: No such file"),
        (7, "made from"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_picture_is_refused_with_its_cause(source, message):
    with pytest.raises(InputError, match=message):
        Image(source, ImageLimits(bytes=8000, pixels=10_000))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_file_with_wrong_bytes_is_read_or_refused():
    chance, read = random.Random(1), 0
    for kind in ("JPEG", "PNG", "WEBP", "TIFF") * 40:
        file = bytearray(from_a_phone(6, kind))
        file[chance.randrange(400)] = chance.randrange(256)
        try:
            image = Image(bytes(file), ImageLimits(pixels=100_000))
        except InputError:
            continue
        read += 1
        assert image.pil().size == (image.width, image.height)
    assert read > 20


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": "a", "raw": True, "images": [square()]}, "raw mode"),
        ({"messages": [{"role": "user", "content": "a"}], "images": [square()]}, "belongs in the message"),
        ({"messages": [{"role": "system", "content": "a", "images": [square()]}]}, "Only the user's"),
        ({"messages": [{"role": "user", "content": "a", "images": [square()] * 40}] * 2}, "80 pictures"),
    ],
)
def test_a_picture_in_the_wrong_place_is_refused(fields, message):
    with pytest.raises(InputError, match=message):
        Request(**fields)
