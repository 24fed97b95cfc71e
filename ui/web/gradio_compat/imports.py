"""Importing the server, which is most of the wait for the page."""

import gc
import importlib
import importlib.util
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from tokenpace.ui.web.gradio_compat.patches import CHECKED_VERSION, patch, patched

log = logging.getLogger(__name__)

UNUSED = {
    "pandas": (),
    "gradio.cli": ("deploy",),
    "gradio.workflow": ("Workflow",),
    "gradio.external": ("load", "load_chat", "load_openapi"),
}
"""Modules that Gradio imports and the page does not use, with the functions that it takes from each."""


@contextmanager
def quickly() -> Iterator[None]:
    """Around the server's start. What it makes lasts as long as the process, so the collector need never read it."""
    gc.disable()
    try:
        _import_fastapi()
        _import_gradio()
        yield
    finally:
        gc.freeze()
        gc.enable()


def _import_fastapi() -> None:
    """Its many models of OpenAPI are then built when that document is asked for."""
    from pydantic import BaseModel

    with patched(BaseModel, "model_config", {"defer_build": True}):
        importlib.import_module("fastapi")


def _import_gradio() -> None:
    spec = None if "gradio" in sys.modules else importlib.util.find_spec("gradio")
    if not (spec and spec.loader):
        return
    gradio = sys.modules["gradio"] = importlib.util.module_from_spec(spec)
    stand_ins = {name: _Deferred(name, functions) for name, functions in UNUSED.items() if name not in sys.modules}
    sys.modules.update(stand_ins)
    try:
        # At every import, it would parse each component's source to rewrite its type stubs.
        patch(importlib.import_module("gradio.component_meta"), "create_or_modify_pyi", lambda *arguments: None)
        spec.loader.exec_module(gradio)
    finally:
        for name in stand_ins:
            del sys.modules[name]
    # To learn that it is not reloading a program under development, it would import its whole command line.
    patch(gradio.Blocks, "_is_running_in_reload_thread", False)
    if gradio.__version__ != CHECKED_VERSION:
        log.warning("Tokenpace was checked with Gradio %s, and this is %s.", CHECKED_VERSION, gradio.__version__)


class _Deferred(ModuleType):
    """Stands in for a module while Gradio is imported. Whatever is used later comes from the real one."""

    def __init__(self, name: str, functions: tuple[str, ...]) -> None:
        super().__init__(name)
        for function in functions:
            setattr(self, function, lambda *args, _name=function, **kwargs: self.__getattr__(_name)(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        if sys.modules.get(self.__name__) is self:
            raise AttributeError(f"{self.__name__}.{name} is wanted during Gradio's import. Take it out of UNUSED.")
        return getattr(importlib.import_module(self.__name__), name)
