"""Opens a model on PyTorch: paged if its attention can be replaced, and compiled if it is on a GPU."""

import logging
from typing import Any

from tokenpace.engine.backends.base import Backend
from tokenpace.engine.backends.files import ModelFiles
from tokenpace.engine.backends.paged import NotPageable, unpaged_warning
from tokenpace.engine.backends.pytorch import private
from tokenpace.engine.backends.pytorch.model import load_model
from tokenpace.engine.backends.pytorch.paged import open_paged
from tokenpace.engine.backends.pytorch.plain import PlainPyTorch
from tokenpace.engine.core.environment import environment

log = logging.getLogger(__name__)


def open_backend(files: ModelFiles) -> Backend:
    model = load_model(files)
    try:
        backend = open_paged(model, files)
    except NotPageable as reason:
        log.info("%s is neither paged nor compiled: %s", files.target, reason, exc_info=reason.__cause__)
        plain = PlainPyTorch(model, files)
        plain.warnings += (unpaged_warning(reason),)
        return plain
    if why_not := _why_not_compiled(model, files):
        log.info("%s is paged, and not compiled: %s", files.target, why_not)
    else:
        log.info("%s is paged, and its decode step will be compiled", files.target)
        backend.compile(mode="reduce-overhead")
    return backend


def _why_not_compiled(model: Any, files: ModelFiles) -> str | None:
    if not files.target.traits.own_memory:
        return "only CUDA's steps are"
    if not environment().compile:
        return "TOKENPACE_COMPILE is 0"
    if getattr(model, "is_quantized", False):
        return "it is quantised"
    return None if private.compiles_whole(model) else "transformers does not compile this architecture"
