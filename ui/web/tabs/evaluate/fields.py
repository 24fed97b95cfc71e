"""Controls that several parts have."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import gradio as gr

from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.engine.core.target import Target
from tokenpace.engine.studies.study import Study
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.kept_forms import UNKEPT
from tokenpace.ui.web.widgets.markup import QUIET
from tokenpace.ui.web.widgets.picker import Values, target_picker
from tokenpace.ui.web.widgets.studies import Updates

log = logging.getLogger(__name__)
Parsed = TypeVar("Parsed")


def small_box(label: str, placeholder: str, visible: bool = True) -> gr.Textbox:
    return gr.Textbox(label=label, placeholder=placeholder, max_lines=1, min_width=120, visible=visible)


def typed(values: Values, box: gr.Textbox) -> str | None:
    return (values[box] or "").strip() or None


def parsed(values: Values, box: gr.Textbox, parse: Callable[[str], Parsed], field: str) -> Parsed | None:
    """An error names `field`, so that it appears at its box."""
    try:
        return parse(text) if (text := typed(values, box)) else None
    except InputError as error:
        raise at_field(field, str(error).removeprefix(f"{box.label} ")) from error


def at_field(field: str, message: str) -> InputError:
    error = InputError(message)
    error.problems = ((field, message),)
    return error


def lines(text: str | None) -> list[str]:
    return [line.strip() for line in (text or "").split("\n") if line.strip()]


class TargetList:
    """A picker, and the targets that were added from it. While there are none, the picker's own counts."""

    def __init__(
        self,
        site: Site,
        opened: list[Any],
        label: str,
        remote: bool = True,
        options: bool = False,
        whole_by_default: bool = False,
    ) -> None:
        """With `options`, a model can be added with every way to run it."""
        self._site, self._whole_by_default = site, whole_by_default
        gr.HTML(markup.heading(label), js_on_load=None, apply_default_css=False)
        self._picker = target_picker(site, opened, label=label, remote=remote)
        self._chosen = gr.Textbox(label=f"{label} chosen", container=False, elem_classes="tp-hidden")
        self._buttons: str = markup.button("Add to the list", "add")
        if options and not site.public:
            self._buttons += markup.button("Add all its options", "add-model")
        panel = markup.panel(self._render(""), elem_classes="tp-targets")
        self.inputs = [*self._picker.inputs, self._chosen]
        panel.action(self._change, set(self.inputs), [self._chosen, panel], trigger_mode="multiple", **QUIET)
        self._chosen.change(self._render, self._chosen, panel, trigger_mode="always_last", **QUIET)

    def read(self, values: Values) -> list[str]:
        return lines(values[self._chosen]) or [self._entry(self._picker.read(values), self._whole_by_default)]

    def _entry(self, target: Target, whole: bool) -> str:
        return target.model if whole and not target.remote and "@" not in target.model else str(target)

    def _change(self, values: Values, event: gr.EventData) -> tuple[str, str]:
        chosen, problem = lines(values[self._chosen]), ""
        try:
            if event.action == "remove":
                chosen = [name for name in chosen if name != event.name]
            else:
                target = self._picker.read(values)
                chosen.append(self._entry(target, whole=event.action == "add-model"))
        except TokenpaceError as error:
            log.info("A target could not be added", exc_info=True)
            problem = markup.error(error)
        text = "\n".join(dict.fromkeys(chosen))
        return text, self._render(text) + problem

    def _render(self, text: str) -> str:
        entries = "".join(
            f"<li>{self._name(name)}{markup.button('Remove', 'remove', name=name)}</li>" for name in lines(text)
        )
        alone = "All options of this model are tried" if self._whole_by_default else "Only this one runs"
        listed = f"<ul>{entries}</ul>" if entries else markup.note(f"{alone}, until you add some.")
        return f'<div class="tp-actions">{self._buttons}</div>{listed}'

    def _name(self, name: str) -> str:
        """As its results will be named, which a preset's name or `auto` does not tell."""
        try:
            target = Target.parse(name)
            if self._site.public:
                target = self._site.redact(self._site.served.find(name).target)
            elif not target.remote:
                check = self._site.engine.models.check(target.model)
                if "@" not in name:
                    return f"<span>{markup.join(short_name(check.model))}, all its options</span>"
                target = check.choose(target.device, target.precision).target
        except TokenpaceError:
            log.info("A listed target cannot run", exc_info=True)  # starting says why
            return f"<span>{markup.join(short_name(name))}</span>"
        return markup.target(str(target), self._site.palette)


class FileBox:
    """An upload. A browser forgets it on a reload, so the file of the study that is shown can be used again."""

    def __init__(self, site: Site, label: str) -> None:
        self._site = site
        self._upload = gr.File(label=label, height=96, elem_classes="tp-upload")
        self._again = gr.Checkbox(
            False, label="Use the same file again", visible=False, elem_classes=[UNKEPT, "tp-again"]
        )
        self.inputs = [self._upload, self._again]

    def read(self, values: Values, study: Study[Any] | None, visitor: gr.Request) -> Path | None:
        if values[self._upload]:
            return Path(values[self._upload])
        return self._kept(study, visitor) if values[self._again] else None

    def show(self, study: Study[Any] | None, visitor: gr.Request) -> Updates:
        file = self._kept(study, visitor)
        label = f"Use {file.name} again" if file else "Use the same file again"
        return {self._again: gr.update(value=bool(file), visible=bool(file), label=label)}

    def _kept(self, study: Study[Any] | None, visitor: gr.Request) -> Path | None:
        return self._site.engine_for(visitor).studies.kept_file(study.id, "file") if study else None
