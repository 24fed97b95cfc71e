"""PyTorch through transformers."""

from tokenpace.engine.backends.base import Backend, ModelFiles
from tokenpace.engine.backends.pytorch_model import load_model
from tokenpace.engine.backends.pytorch_paged import open_paged
from tokenpace.engine.backends.pytorch_plain import PlainPyTorch


def open_backend(files: ModelFiles) -> Backend:
    model = load_model(files)
    return open_paged(model, files) or PlainPyTorch(model, files)
