"""Importing the server, which is most of the wait for the page."""

import gc
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quickly() -> Iterator[None]:
    """Around the server's imports. What they make lasts as long as the process, so the collector need never read it."""
    gc.disable()
    try:
        _import_gradio()
        yield
    finally:
        gc.freeze()
        gc.enable()


def _import_gradio() -> None:
    """At every import, Gradio parses each component's source to rewrite its type stubs. It has no setting for that."""
    spec = None if "gradio" in sys.modules else importlib.util.find_spec("gradio")
    if spec and spec.loader:
        gradio = sys.modules["gradio"] = importlib.util.module_from_spec(spec)
        vars(importlib.import_module("gradio.component_meta"))["create_or_modify_pyi"] = lambda *arguments: None
        spec.loader.exec_module(gradio)
