"""Opens a GGUF file on a GPU if the build has one that can take it, and otherwise on the processor."""

import logging

from tokenpace.engine.backends.base import Backend
from tokenpace.engine.backends.files import RECIPE_FILE, ModelFiles
from tokenpace.engine.backends.llamacpp.library import gpus
from tokenpace.engine.backends.llamacpp.model import LlamaCpp
from tokenpace.engine.backends.llamacpp.trial import try_out
from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.core.files import read_json
from tokenpace.engine.core.notices import Notice

log = logging.getLogger(__name__)


def open_backend(files: ModelFiles) -> Backend:
    if not gpus():
        return _open(files, use_gpu=False)
    try:
        return _open(files, use_gpu=True)
    except TokenpaceError:
        log.info("%s could not be loaded on a GPU", files.target, exc_info=True)
    backend = _open(files, use_gpu=False)
    text = "The GPU could not take this model, so it ran on the processor. Try a lower precision."
    backend.warnings += (Notice(text, "gpu_passed_over"),)
    return backend


def _open(files: ModelFiles, use_gpu: bool) -> Backend:
    path = files.folder / files.weights[0]
    try_out(path, "gpu" if use_gpu else "processor")
    backend = LlamaCpp(path, files.target.precision, files.threads, use_gpu)
    backend.runtime.details["recipe"] = read_json(files.folder / RECIPE_FILE)
    return backend
