"""Opens an export of optimum-intel's, stateful or not, in the fastest way that works for it."""

import logging
import platform
from collections.abc import Callable
from dataclasses import replace

from tokenpace.engine.backends.base import Backend
from tokenpace.engine.backends.files import ModelFiles
from tokenpace.engine.backends.openvino.compile import Graph, device_of
from tokenpace.engine.backends.openvino.graph import has_plain_attention, page_attention
from tokenpace.engine.backends.openvino.paged import PagedOpenVINO
from tokenpace.engine.backends.openvino.plain import PlainOpenVINO
from tokenpace.engine.backends.paged import NotPageable, unpaged_warning
from tokenpace.engine.backends.windows import attention_windows
from tokenpace.engine.core.errors import brief
from tokenpace.engine.core.files import read_json
from tokenpace.engine.core.notices import Notice

log = logging.getLogger(__name__)


def open_backend(files: ModelFiles) -> Backend:
    """Opens the model with paged attention if it can have that, and otherwise as it was exported."""
    try:
        backend = _with_kernel_or_without(_open_paged, files)
    except NotPageable as reason:
        log.info("%s is not paged: %s", files.target, reason, exc_info=reason.__cause__)
        warning = unpaged_warning(reason)
    else:
        log.info("%s is paged, with its KV cache in %s", files.target, backend.runtime.kv_cache)
        return backend
    backend = _with_kernel_or_without(lambda files: PlainOpenVINO(Graph(files)), files)
    backend.warnings += (warning,)
    return backend


def _with_kernel_or_without(open_graph: Callable[[ModelFiles], Backend], files: ModelFiles) -> Backend:
    """If the model fails in any way with Tokenpace's kernel, this opens it with OpenVINO's own products."""
    try:
        return open_graph(files)
    except Exception as error:
        cause = error.__cause__ if isinstance(error, NotPageable) else error
        if not (files.kernel and cause):
            raise
        log.info("%s does not open with the kernel %s", files.target, files.kernel, exc_info=True)
        text = f"Tokenpace's kernel could not be used ({brief(cause, 160)}), so OpenVINO's slower products ran."
    backend = open_graph(replace(files, kernel=None))
    backend.warnings += (Notice(text, "kernel_failed"),)
    return backend


def _open_paged(files: ModelFiles) -> PagedOpenVINO:
    if device_of(files) != "CPU":
        raise NotPageable("on OpenVINO only the CPU has it")
    if files.rope_switch:
        raise NotPageable("LongRoPE encodes every position anew past a certain length")
    graph = Graph(files)
    model = graph.model
    if not model.get_sinks():
        raise NotPageable("it was exported without state")
    windows = attention_windows(read_json(files.folder / "config.json"))
    if windows is None or not has_plain_attention(model):
        raise NotPageable("its layers keep more than a plain KV cache")
    try:
        page_attention(model, windows)
        # On ARM, OpenVINO computes in fp16, and its paged attention then takes only an int8 cache.
        return PagedOpenVINO(graph, int8_cache=is_arm() and not files.precision.exact)
    except NotPageable:
        raise
    except Exception as error:  # OpenVINO lacks the attention for this processor or head size, or it has changed.
        raise NotPageable(f"OpenVINO failed to set it up ({brief(error, 160)})") from error


def is_arm() -> bool:
    return platform.machine().lower() in ("arm64", "aarch64")
