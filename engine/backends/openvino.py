"""OpenVINO, driving infer requests directly. Takes optimum-intel's exports, stateful or not."""

import contextlib
from typing import Any

import openvino as ov

from tokenpace.engine.backends.base import Backend, ModelFiles
from tokenpace.engine.backends.openvino_compile import device_of
from tokenpace.engine.backends.openvino_graph import has_plain_attention, page_attention
from tokenpace.engine.backends.openvino_paged import PagedOpenVINO
from tokenpace.engine.backends.openvino_plain import PlainOpenVINO
from tokenpace.engine.files import read_json
from tokenpace.engine.models.exports import MODEL_XML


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
