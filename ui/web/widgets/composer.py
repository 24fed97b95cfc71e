"""The message box of Chat and Compare, with its attached files and a meter of how full the context is.

The browser holds a picture as a data URL, and a file as its text. Both are sent inside the call itself, so no
upload stays on the server for another visitor to ask for.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import gradio as gr
import htpy as h
from fastapi import FastAPI
from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse
from markupsafe import Markup

from tokenpace.engine.core.attachments import MAX_FILES, Attachment
from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.images import Image
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.request import Message, PromptSize, Request
from tokenpace.engine.core.units import count
from tokenpace.engine.front import Front
from tokenpace.ui.web.gradio_compat.routes import READ_FILE
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.calls import LATEST, Call, Updates, in_browser, on

log = logging.getLogger(__name__)
UNCOUNTED_CHARACTERS = 200  # a first message this short fits any model
_OVER_LIMIT = "over_public_limit"
_PAPER_CLIP = "m20 11.5-8 8a5 5 0 0 1-7-7l8.5-8.5a3.3 3.3 0 0 1 4.7 4.7l-8.5 8.5a1.7 1.7 0 0 1-2.4-2.4l7.7-7.7"


class Composer:
    """Lays out the box with its buttons, which have the labels `send` and `stop`."""

    def __init__(self, site: Site, label: str, placeholder: str, send: str, stop: str, **options: Any) -> None:
        self._site = site
        pictures = site.image_limits
        limits = {"pictures": pictures.pictures, "pictureBytes": pictures.bytes}
        limits |= {"files": MAX_FILES, "fileBytes": site.file_limits.bytes}
        about = "Attach text, code, PDF or Word files, or pictures"
        attach = h.button(".tp-attach", type="button", aria_label="Attach files", title=about)[
            h.svg(viewBox="0 0 24 24", aria_hidden="true")[h.path(d=_PAPER_CLIP)]
        ]
        parts = [h.div(".tp-tray"), attach, h.input(type="file", multiple=True, hidden=True), h.div(".tp-meter")]
        with gr.Row(elem_classes="tp-composer", **options):
            props = {"label": f"Attached to {label}", "limits": limits, "command": None, "sizes": None}
            self.attached = markup.widget("Composer", ["count"], parts, [], elem_classes="tp-attachments", **props)
            self.message = gr.Textbox(
                label=label, placeholder=placeholder, container=False, max_lines=8, autofocus=label == "Message"
            )
            # Send keeps its place, so that the second half of a double click does not land on Stop.
            self.stop = gr.Button(stop, variant="stop", visible=False)
            self.send = gr.Button(send, variant="primary")
        self.inputs = [self.message, self.attached]
        self.triggers = [self.message.submit, self.send.click]

    def read(self, call: Call) -> Message:
        waiting, limits = _entries(call[self.attached]), self._site.image_limits
        urls = [str(entry["url"]) for entry in waiting if "url" in entry]
        limits.check_count(len(urls))
        images, files = [Image.from_url(url, limits) for url in urls], _files(waiting).values()
        return Message(role="user", content=call[self.message] or "", images=images, files=files)

    def taken(self, call: Call) -> Updates:
        """Removes what was sent from the box. The browser does it, so that letters typed since then stay."""
        ids = [entry.get("id") for entry in _entries(call[self.attached])]
        return self._command(taken=call[self.message] or "", ids=ids)

    def given_back(self, message: Message) -> Updates:
        """Puts a message that got no reply back in the box, before any text that is already there."""
        entries = [{"url": image.data_url()} for image in message.images] + list(map(_entry_of, message.files))
        return self._command(back=message.content, entries=entries)

    def count_with(self, build: Callable[[Call, Message], list[Request]], inputs: Any, changes: list[Any]) -> None:
        """Keeps the meter current. `build` returns the request that each target would get for a message."""

        def measure(call: Call) -> Any:
            waiting, labels = _entries(call.event.waiting), {}
            try:
                files = _files(waiting)
                requests = build(call, Message(role="user", content=call[self.message] or ".", files=files.values()))
                for request in requests:
                    _check_public_limit(self._site, request)
                meter, sizes = _measure(call.engine, requests, new_pictures=len(waiting) - len(files))
                labels = dict(zip(files, sizes, strict=True))
            except TokenpaceError as error:  # shown only for files and limits; Send reports the rest
                log.info("A message's tokens could not be counted", exc_info=True)
                at_stake = any("file" in entry for entry in waiting) or error.code == _OVER_LIMIT
                meter = markup.warnings([error.notice] if at_stake else [])
            return gr.update(sizes={"meter": meter, "files": labels, "failed": not labels})

        on(self._site, self.attached.count, measure, [self.message, *inputs], [self.attached], mode=LATEST)
        in_browser(changes, "() => { dispatchEvent(new Event('tp-recount')) }")

    def _command(self, **command: Any) -> Updates:
        return {self.attached: gr.update(command=command | {"id": secrets.token_hex(4)})}


def add_file_route(app: FastAPI, site: Site) -> None:
    """Adds the route that turns a file into text. It keeps nothing."""
    one_at_a_time = asyncio.Lock()  # reading a PDF takes processor time from the model

    @app.post(READ_FILE, include_in_schema=False)
    async def read_file(name: str, request: HttpRequest) -> JSONResponse:
        data, limits = bytearray(), site.file_limits
        try:
            if site.policy:
                site.policy.admission.rate.charge(request.state.caller.client)
            async for chunk in request.stream():
                data += chunk
                limits.check_bytes(name, len(data))
            async with one_at_a_time:
                file = await asyncio.to_thread(Attachment.read, name, bytes(data), limits)
        except TokenpaceError as error:
            log.info("An attached file was refused (%s)", error.code)
            return JSONResponse({"error": str(error)}, 400)
        return JSONResponse(_entry_of(file))


def _check_public_limit(site: Site, request: Request) -> None:
    characters = sum(message.characters for message in request.conversation())
    if site.public and characters > (limit := site.hosting.limits.prompt_characters):
        message = f"The conversation has {characters:,} characters, and this server takes {limit:,}. Send less at once."
        raise InputError(message, _OVER_LIMIT)


def _entry_of(file: Attachment) -> dict[str, Any]:
    return {"file": file.model_dump(), "warning": " ".join(file.warnings)}


def _entries(value: object) -> list[dict[str, Any]]:
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []


def _files(entries: Sequence[dict[str, Any]]) -> dict[str, Attachment]:
    return {str(e.get("id")): Attachment(**e["file"]) for e in entries if isinstance(e.get("file"), dict)}


def _measure(engine: Front, requests: Sequence[Request], new_pictures: int) -> tuple[Markup, list[dict[str, Any]]]:
    """Returns the meter for the target with the least room, and the size of each file of the new message."""
    earlier, new = requests[0].messages[:-1], requests[0].messages[-1]
    if not (earlier or new.characters > UNCOUNTED_CHARACTERS or new.files or new_pictures):
        return markup.join(), []

    def size_of(request: Request, messages: Sequence[Message]) -> PromptSize:
        texts = tuple(message.model_copy(update={"images": ()}) for message in messages)
        return engine.count_tokens(request.model_copy(update={"messages": texts}))

    sized = [(size_of(request, request.messages), request) for request in requests]
    size, request = max(sized, key=lambda pair: pair[0].tokens / (pair[0].context_length or 10**12))
    context, about, files = size.context_length, "about " * size.estimated, []
    alone = bare = size_of(request, [new.model_copy(update={"files": ()})]).tokens
    for file in new.files:
        tokens = size_of(request, [new.model_copy(update={"files": (file,)})]).tokens - bare
        alone += tokens
        fits = None if context is None else alone < context
        verdict = {True: " · fits", False: " · does not fit", None: ""}[fits]
        files.append({"label": f"{about}{count(tokens, 'token')}{verdict}", "fits": fits})
    # Only a loaded model can tell how many tokens a picture takes, and that is from tens to thousands.
    pictures = len(request.all_images) + new_pictures
    on_top = f", and on top of that the tokens of {count(pictures, 'picture')}" if pictures else ""
    if context is None:
        return markup.join(h.span[f"{about}{count(size.tokens, 'token')}{on_top}".capitalize()]), files
    bar = h.meter(value=size.tokens, max=context, high=int(0.8 * context), aria_label="How full the context is")
    line = markup.join(bar, h.span[f"Context: {about}{size.tokens:,} of {context:,} tokens{on_top}"])
    if size.tokens < context:
        return line, files
    if alone >= context:
        problem = "This message does not fit. Shorten it, remove a file, or choose a model with a longer context."
    elif len(requests) > 1:
        problem = "The conversation no longer fits. Start a new comparison."
    else:
        names = ", ".join(file.name for message in earlier for file in message.files)
        problem = "The oldest turns will be left out" + (f", and with them perhaps {names}." if names else ".")
    return line + markup.warnings([Notice(problem, "context_full", severity="serious")]), files
