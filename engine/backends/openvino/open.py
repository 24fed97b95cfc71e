"""OpenVINO, driving infer requests directly. Takes optimum-intel's exports, stateful or not."""

import contextlib
from typing import Any

import openvino as ov

from tokenpace.engine.backends.base import Backend
from tokenpace.engine.backends.files import ModelFiles
from tokenpace.engine.backends.openvino.compile import device_of
from tokenpace.engine.backends.openvino.exports import MODEL_XML
from tokenpace.engine.backends.openvino.graph import has_plain_attention, page_attention
from tokenpace.engine.backends.openvino.paged import PagedOpenVINO
from tokenpace.engine.backends.openvino.plain import PlainOpenVINO
from tokenpace.engine.core.files import read_json


def open_backend(files: ModelFiles) -> Backend:
    def read() -> Any:
        return ov.Core().read_model(files.folder / MODEL_XML)

    model = read()
    if device_of(files) == "CPU" and model.get_sinks() and has_plain_attention(model) and not files.rope_switch:
        if page_attention(model, read_json(files.folder / "config.json")):
            with contextlib.suppress(RuntimeError):
                return PagedOpenVINO(model, files)
        model = read()  # the attempt has changed it
    return PlainOpenVINO(model, files)
