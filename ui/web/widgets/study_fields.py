"""The controls that the forms of studies share: limits, targets, files and prompts."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gradio as gr
import htpy as h
from markupsafe import Markup

from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.target import Target
from tokenpace.engine.studies.study import Study
from tokenpace.ui.web.gradio_compat.routes import is_cached
from tokenpace.ui.web.site import Site, Updates, Values, caller_of
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.kept_forms import UNKEPT
from tokenpace.ui.web.widgets.markup import FOLLOW_UP, LATEST
from tokenpace.ui.web.widgets.picker import target_picker
from tokenpace.ui.wording.typed import read_typed

log = logging.getLogger(__name__)


def lines(text: str | None) -> list[str]:
    return [line.strip() for line in (text or "").split("\n") if line.strip()]


class Boxes:
    """A row of one-line text boxes, each of which fills the request's field of the same name."""

    def __init__(self, labels: Mapping[str, str], **placeholders: str | None) -> None:
        """A box whose placeholder is None is left out."""
        with gr.Row():
            self._boxes = {
                field: gr.Textbox(label=labels[field], placeholder=placeholder, max_lines=1, min_width=120)
                for field, placeholder in placeholders.items()
                if placeholder is not None
            }
        self.inputs = list(self._boxes.values())

    def read(self, values: Values) -> dict[str, Any]:
        return read_typed(**{field: values[box] for field, box in self._boxes.items()})


class TargetList:
    """A picker, and the targets that were added from it. While there are none, the picker's own target is used."""

    def __init__(
        self,
        site: Site,
        opened: list[Any],
        label: str,
        remote: bool = True,
        options: bool = False,
        whole_by_default: bool = False,
    ) -> None:
        """With `options`, a model can be added with every way to run it, as it is with `whole_by_default`."""
        self._site, self._whole_by_default = site, whole_by_default
        gr.HTML(markup.heading(label), js_on_load=None, apply_default_css=False)
        self._picker = target_picker(site, opened, label=label, remote=remote)
        self._chosen = gr.Textbox(label=f"{label} chosen", container=False, elem_classes="tp-hidden")
        whole = markup.button("Add all its options", "add-model") if options and not site.public else None
        self._buttons = markup.actions(markup.button("Add to the list", "add"), whole)
        panel = markup.panel(self._render(""), elem_classes="tp-targets")
        self.inputs = [*self._picker.inputs, self._chosen]
        panel.action(self._change, set(self.inputs), [self._chosen, panel], **FOLLOW_UP)
        self._chosen.change(self._render, self._chosen, panel, **LATEST)

    def read(self, values: Values) -> list[str]:
        return lines(values[self._chosen]) or [self._entry(self._picker.read(values), self._whole_by_default)]

    def _entry(self, target: Target, whole: bool) -> str:
        return target.model if whole and not target.remote and "@" not in target.model else str(target)

    def _change(self, values: Values, event: gr.EventData) -> tuple[str, str]:
        chosen, problem = lines(values[self._chosen]), None
        try:
            if event.action == "remove":
                chosen = [name for name in chosen if name != event.name]
            else:
                chosen.append(self._entry(self._picker.read(values), whole=event.action == "add-model"))
        except TokenpaceError as error:
            log.info("A target could not be added", exc_info=True)
            problem = markup.error(error)
        text = "\n".join(dict.fromkeys(chosen))
        return text, markup.join(self._render(text), problem)

    def _render(self, text: str) -> Markup:
        entries = [h.li[self._name(name), markup.button("Remove", "remove", name=name)] for name in lines(text)]
        alone = "All options of this model are tried" if self._whole_by_default else "Only this one runs"
        return markup.join(self._buttons, h.ul[entries] if entries else markup.note(f"{alone}, until you add some."))

    def _name(self, name: str) -> h.Node:
        """Names a target as its results will be named, which a preset's name or `auto` does not tell."""
        try:
            target = Target.parse(name)
            if self._site.public:
                target = self._site.redact(self._site.served.find(name).target)
            elif not (target.remote or target.task):
                check = self._site.engine.models.check(target.model)
                if "@" not in name:
                    return h.span[f"{short_name(check.model)}, all its options"]
                target = check.choose(target.device, target.precision).target
        except TokenpaceError:
            log.info("A listed target cannot run", exc_info=True)  # starting says why
            return h.span[short_name(name)]
        return markup.target(str(target), self._site.palette)


class FileBox:
    """An upload that outlasts a reload. The file of the study that is shown can be used again without one."""

    def __init__(self, site: Site, label: str) -> None:
        self._site = site
        self._upload = gr.File(label=label, height=96, elem_classes="tp-upload")
        self._again = gr.Checkbox(
            False, label="Use the same file again", visible=False, elem_classes=[UNKEPT, "tp-again"]
        )
        self.uploads = [self._upload, self._again]
        # A reload keeps a form's text but not its files, and this text leads back to the upload.
        path = gr.Textbox(label="Upload", container=False, elem_classes="tp-hidden")
        self.inputs = [path]
        self._upload.change(None, self._upload, path, js="(file) => file?.path ?? ''", **FOLLOW_UP)
        path.change(self._upload_to_show, [path, self._upload], self._upload, **LATEST)

    def read(self, values: Values, study: Study[Any] | None, visitor: gr.Request) -> Path | None:
        if values[self._upload]:
            return Path(values[self._upload])
        return self._kept(study, visitor) if values[self._again] else None

    def show(self, study: Study[Any] | None, visitor: gr.Request) -> Updates:
        file = self._kept(study, visitor)
        label = f"Use {file.name} again" if file else "Use the same file again"
        return {self._again: gr.update(value=bool(file), visible=bool(file), label=label)}

    def _upload_to_show(self, path: str, upload: str | None, visitor: gr.Request) -> Any:
        if (path or None) == upload:
            return gr.skip()
        return path if is_cached(path) and self._site.may_open(path, caller_of(visitor).owner) else None

    def _kept(self, study: Study[Any] | None, visitor: gr.Request) -> Path | None:
        return self._site.engine_for(visitor).studies.kept_file(study.id, "file") if study else None


class OwnPrompts:
    """Prompts that are either typed or in a file."""

    def __init__(self, site: Site, labels: Mapping[str, str], info: str = "One on each line") -> None:
        self._typed = gr.Textbox(label=labels["prompts"], info=info, lines=3, max_lines=8)
        self.file = FileBox(site, "Or a file: CSV, Excel, JSON or text")
        self._column = Boxes({"column": "Prompt column"}, column="found by its name")
        self.inputs = [self._typed, *self.file.inputs, *self._column.inputs]

    def read(self, values: Values, file: Path | None) -> dict[str, Any]:
        """Returns the request's fields, which are none if there are no prompts."""
        prompts = lines(values[self._typed])
        if prompts and file:
            way_out = (
                "Clear one." if values[self.file.uploads[0]] else f"Clear them, or untick “Use {file.name} again”."
            )
            raise InputError(f"There are typed prompts and also a file. {way_out}", field="prompts")
        return {"file": file, **self._column.read(values)} if file else {"prompts": prompts} if prompts else {}
