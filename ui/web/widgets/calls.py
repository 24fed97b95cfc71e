"""Attaches handlers to the page's events with `on`, and gives each handler a `Call`."""

import inspect
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import gradio as gr

from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.front import Front
from tokenpace.engine.hosting.limits import Caller
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.widgets import markup

log = logging.getLogger(__name__)
Updates = dict[Any, Any]
"""A handler returns this: a new value for each component that changes."""
# Gradio's trigger modes: handle every event, or at least the latest. By default it drops those that come while busy.
EVERY, LATEST = "multiple", "always_last"


@dataclass(frozen=True)
class Call:
    """One call from the page. `call[control]` is the value of one of its listener's inputs."""

    site: Site
    values: Mapping[Any, Any]
    request: gr.Request
    event: gr.EventData

    def __getitem__(self, control: Any) -> Any:
        return self.values[control]

    def text(self, box: Any) -> str:
        return (self.values[box] or "").strip()

    @property
    def caller(self) -> Caller:
        """Who sent the call, as the gate identified them. Nothing in a request's body can change it."""
        return self.request.request.state.caller

    @property
    def engine(self) -> Front:
        return self.site.engine_for(self.caller)

    @property
    def page_id(self) -> str:
        """The id of the browser tab that sent the call. A reload gives it a new one."""
        return self.request.session_hash


def on(
    site: Site,
    events: Any,
    handler: Callable[[Call], Any],
    inputs: Iterable[Any] = (),
    outputs: Iterable[Any] = (),
    *,
    errors: gr.HTML | None = None,
    labels: Mapping[str, str] | None = None,
    mode: str | None = None,
) -> Any:
    """Calls the handler on an event, or on each of a list. Chain another handler with the result's `then`.

    The handler returns or yields `Updates`, or the value of its only output. If it returns None, nothing changes.
    A TokenpaceError is shown in the panel `errors`, which counts as an output, with field names from `labels`. Without
    that panel it is only logged, which suits a listener whose failure another listener reports.
    """
    outputs = list(dict.fromkeys([*outputs, errors] if errors else outputs))
    unchanged = gr.skip() if outputs else None

    def refusal(error: TokenpaceError) -> Any:
        if errors:
            return {errors: markup.error(error, labels)}
        log.info("A call from the page failed", exc_info=error)
        return unchanged

    def answer(values: Any, request: gr.Request, event: gr.EventData) -> Any:
        try:
            result = handler(Call(site, values, request, event))
        except TokenpaceError as error:
            return refusal(error)
        return unchanged if result is None else result

    def answer_in_steps(values: Any, request: gr.Request, event: gr.EventData) -> Iterator[Any]:
        try:
            yield from handler(Call(site, values, request, event))
        except TokenpaceError as error:
            yield refusal(error)

    function = answer_in_steps if inspect.isgeneratorfunction(handler) else answer
    return _listen(events, function, set(inputs), outputs, trigger_mode=mode)


def in_browser(events: Any, script: str, inputs: Any = None, outputs: Any = None, mode: str | None = None) -> Any:
    """Runs a JavaScript function at the events. It gets the inputs' values, and returns those of the outputs."""
    return _listen(events, None, inputs, outputs, js=script, trigger_mode=mode)


def _listen(events: Any, *arguments: Any, **options: Any) -> Any:
    listen = partial(gr.on, events) if isinstance(events, list) else events
    return listen(*arguments, show_progress="hidden", api_visibility="private", **options)


@contextmanager
def only_logged(what: str) -> Iterator[None]:
    """Logs a TokenpaceError and goes on after the block. It is for a failure that the page reports elsewhere."""
    try:
        yield
    except TokenpaceError:
        log.info(what, exc_info=True)
