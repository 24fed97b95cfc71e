"""OpenVINO, driving infer requests directly. Takes optimum-intel's exports, stateful or not."""

import logging
import platform
from typing import Any

import openvino as ov

from tokenpace.engine.backends.base import Backend
from tokenpace.engine.backends.files import ModelFiles
from tokenpace.engine.backends.openvino.compile import device_of
from tokenpace.engine.backends.openvino.exports import main_graph
from tokenpace.engine.backends.openvino.graph import has_plain_attention, page_attention
from tokenpace.engine.backends.openvino.paged import PagedOpenVINO
from tokenpace.engine.backends.openvino.plain import PlainOpenVINO
from tokenpace.engine.backends.paged import NotPageable, unpaged_warning
from tokenpace.engine.backends.windows import attention_windows
from tokenpace.engine.core.errors import brief
from tokenpace.engine.core.files import read_json

log = logging.getLogger(__name__)


def open_backend(files: ModelFiles) -> Backend:
    try:
        backend: Backend = _open_paged(files)
    except NotPageable as reason:
        log.info("%s is not paged: %s", files.target, reason, exc_info=reason.__cause__)
        warning = unpaged_warning(reason)
    else:
        log.info("%s is paged, with its KV cache in %s", files.target, backend.runtime.kv_cache)
        return backend
    backend = PlainOpenVINO(_read(files), files)  # read again, since an attempt changes the graph
    backend.warnings = (warning,)
    return backend


def _read(files: ModelFiles) -> Any:
    return ov.Core().read_model(main_graph(files.folder))


def _open_paged(files: ModelFiles) -> PagedOpenVINO:
    if device_of(files) != "CPU":
        raise NotPageable("on OpenVINO only the CPU has it")
    if files.rope_switch:
        raise NotPageable("LongRoPE encodes every position anew past a certain length")
    model = _read(files)
    if not model.get_sinks():
        raise NotPageable("it was exported without state")
    windows = attention_windows(read_json(files.folder / "config.json"))
    if windows is None or not has_plain_attention(model):
        raise NotPageable("its layers keep more than a plain KV cache")
    try:
        page_attention(model, windows)
        # On ARM, OpenVINO computes in fp16, and its paged attention then takes only an int8 cache.
        return PagedOpenVINO(model, files, int8_cache=is_arm() and not files.precision.exact)
    except NotPageable:
        raise
    except Exception as error:  # a kernel is missing, or this OpenVINO has changed
        raise NotPageable(f"OpenVINO failed to set it up ({brief(error, 160)})") from error


def is_arm() -> bool:
    return platform.machine().lower() in ("arm64", "aarch64")
