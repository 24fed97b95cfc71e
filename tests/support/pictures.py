"""Small picture files."""

import base64
import io

import PIL.Image


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def square(colour="red", size=(32, 32), kind="PNG"):
    return saved(PIL.Image.new("RGB", size, colour), kind)


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()
