"""PyTorch through transformers."""

from tokenpace.engine.backends.base import Backend
from tokenpace.engine.backends.files import ModelFiles
from tokenpace.engine.backends.pytorch.model import load_model
from tokenpace.engine.backends.pytorch.paged import open_paged
from tokenpace.engine.backends.pytorch.plain import PlainPyTorch


def open_backend(files: ModelFiles) -> Backend:
    model = load_model(files)
    return open_paged(model, files) or PlainPyTorch(model, files)
