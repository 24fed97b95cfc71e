"""The form of a study: its controls, and the fields of a request that they fill."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gradio as gr
import htpy as h
from markupsafe import Markup

from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.target import Target
from tokenpace.engine.studies.study import Study
from tokenpace.ui.web.gradio_compat.routes import is_cached
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.calls import EVERY, LATEST, Call, Updates, in_browser, on, only_logged
from tokenpace.ui.web.widgets.picker import Picker, target_picker
from tokenpace.ui.web.widgets.settings import PromptControls, SamplingControls
from tokenpace.ui.wording.typed import read_typed

Fields = dict[str, Any]
Reader = Callable[[Call], Fields]


def lines(text: str | None) -> list[str]:
    return [line.strip() for line in (text or "").split("\n") if line.strip()]


class StudyForm:
    """Lays out controls, each for a field of the study's request, and reads them all into those fields."""

    def __init__(self, site: Site, opened: list[Any], shown_study: Callable[[Call], Study[Any] | None]) -> None:
        self.site, self.opened, self._shown_study = site, opened, shown_study
        self.inputs: list[Any] = []
        self.labels: dict[str, str] = {}
        """The label of each field's control, by which an error in that field is shown."""
        self.own_file: FileBox | None = None
        """The upload for the field `file`, which is kept with the study."""
        self.pickers: list[Picker] = []
        self._readers: list[Reader] = []
        self._stand_ins: list[Reader] = []

    def read(self, call: Call) -> Fields:
        return _read_all(self._readers, call)

    def labels_in_sight(self, call: Call) -> Mapping[str, str]:
        """Returns each field's label. A field whose control is hidden gets the label of its `errors_at` field."""
        return self.labels | _read_all(self._stand_ins, call)

    def add(self, field: str, control: Any, parse: Callable[[Any], Any] | None = None) -> Any:
        """Binds a Gradio control to a field. Without `parse`, typed text is parsed like the matching flag."""

        def read(call: Call) -> Fields:
            if parse:
                return {field: parse(call[control])}
            return read_typed(**{field: call[control]}) if isinstance(control, gr.Textbox) else {field: call[control]}

        self._include([control], read, **{field: control.label})
        return control

    def boxes(self, **boxes: tuple[str, str | None]) -> None:
        """Adds a row of one-line boxes, each with a label and a placeholder. One with no placeholder is left out."""
        with gr.Row():
            for field, (label, placeholder) in boxes.items():
                if placeholder is not None:
                    self.add(field, _box(label, placeholder))

    def target(self, field: str, label: str, start: Target | None = None, remote: bool = True) -> None:
        picker = self._picker(label, start, remote)
        self._include(picker.inputs, lambda call: {field: str(picker.read(call))}, **{field: label})

    def targets(self, field: str, label: str, remote: bool = True, options: bool = False, whole: bool = False) -> None:
        targets = TargetList(self.site, self._picker(label, None, remote), label, options, whole)
        self._include(targets.inputs, lambda call: {field: targets.read(call)}, **{field: label})

    def file(self, field: str, label: str) -> None:
        box = FileBox(self.site, label, self._shown_study if field == "file" else None)
        self._include(box.inputs, lambda call: {field: box.read(call)}, **{field: label})
        if field == "file":
            self.own_file = box

    def prompts(self, label: str, info: str = "One on each line") -> None:
        """Adds prompts that are either typed or in a file. They fill no field while there are none."""
        typed = gr.Textbox(label=label, info=info, lines=3, max_lines=8)
        self.own_file = box = FileBox(self.site, "Or a file: CSV, Excel, JSON or text", self._shown_study)
        with gr.Row():
            column = _box("Prompt column", "found by its name")

        def read(call: Call) -> Fields:
            prompts, file = lines(call[typed]), box.read(call)
            if prompts and file:
                way_out = "Clear one." if call[box.upload] else f"Clear them, or untick “Use {file.name} again”."
                raise InputError(f"There are typed prompts and also a file. {way_out}", field="prompts")
            if file:
                return {"file": file, **read_typed(column=call[column])}
            return {"prompts": prompts} if prompts else {}

        self._include([typed, *box.inputs, column], read, prompts=label, column=column.label)

    def system_prompt_and_template(self, folded: bool = False) -> None:
        controls = PromptControls(self.site, self.opened, folded)
        self._include(controls.inputs, controls.read)

    def sampling(self) -> None:
        controls = SamplingControls(self.site, self.opened)
        self._include(controls.inputs, lambda call: {"settings": controls.read(call)})

    @contextmanager
    def only_if(self, control: Any, values: Collection[Any], errors_at: str | None = None) -> Iterator[None]:
        """Shows and reads the controls in this block only while `control` has one of the values.

        While they are hidden, an error in one of their fields is shown at the field `errors_at`.
        """

        def is_shown(call: Call) -> bool:
            return call[control] in values

        outer_readers, outer_fields = self._readers, set(self.labels)
        self._readers = readers = list[Reader]()
        with gr.Column(visible=control.value in values, elem_classes="tp-side") as box:
            yield
        self._readers, fields = outer_readers, self.labels.keys() - outer_fields
        self._include([control], lambda call: _read_all(readers, call) if is_shown(call) else {})
        if errors_at:
            self._stand_ins.append(lambda call: {} if is_shown(call) else dict.fromkeys(fields, self.labels[errors_at]))
        on(self.site, control.change, lambda call: gr.update(visible=is_shown(call)), [control], [box])

    def _picker(self, label: str, start: Target | None, remote: bool) -> Picker:
        markup.static(markup.heading(label))
        self.pickers.append(target_picker(self.site, self.opened, start, label, remote))
        return self.pickers[-1]

    def _include(self, inputs: Iterable[Any], read: Reader, /, **labels: str) -> None:
        self.inputs += inputs
        self.labels |= labels
        self._readers.append(read)


def _read_all(readers: Sequence[Reader], call: Call) -> Fields:
    return {field: value for read in readers for field, value in read(call).items()}


def _box(label: str, placeholder: str) -> gr.Textbox:
    return gr.Textbox(label=label, placeholder=placeholder, max_lines=1, min_width=120)


class TargetList:
    """A picker, and the targets that were added from it. While there are none, the picker's own target is used."""

    def __init__(self, site: Site, picker: Picker, label: str, options: bool, whole: bool) -> None:
        """With `options`, a button adds all of a model's options. With `whole`, an empty list tries them all."""
        self._site, self._picker, self._whole = site, picker, whole
        self._chosen = markup.hidden_box(f"{label} chosen")
        add_model = options and not site.public and markup.button("Add all its options", "add-model")
        self._buttons = markup.actions(markup.button("Add to the list", "add"), add_model)
        panel = markup.panel(self._render([]), elem_classes="tp-targets")
        problem = markup.panel()
        self.inputs = [*self._picker.inputs, self._chosen]

        def change(call: Call) -> Updates:
            chosen = self._after_action(call)
            return {self._chosen: "\n".join(chosen), panel: self._render(chosen), problem: ""}

        on(site, panel.action, change, self.inputs, [self._chosen, panel], errors=problem, mode=EVERY)
        on(site, self._chosen.change, lambda call: self._render(lines(call[self._chosen])), [self._chosen], [panel])

    def read(self, call: Call) -> list[str]:
        return lines(call[self._chosen]) or [self._picked(call, self._whole)]

    def _picked(self, call: Call, whole: bool) -> str:
        target = self._picker.read(call)
        return target.model if whole and not target.remote and "@" not in target.model else str(target)

    def _after_action(self, call: Call) -> list[str]:
        chosen = lines(call[self._chosen])
        if call.event.action == "remove":
            return [name for name in chosen if name != call.event.name]
        return list(dict.fromkeys([*chosen, self._picked(call, whole=call.event.action == "add-model")]))

    def _render(self, chosen: Sequence[str]) -> Markup:
        entries = [h.li[self._name(name), markup.button("Remove", "remove", name=name)] for name in chosen]
        alone = "All options of this model are tried" if self._whole else "Only this one runs"
        return markup.join(self._buttons, h.ul[entries] if entries else markup.note(f"{alone}, until you add some."))

    def _name(self, name: str) -> h.Node:
        """Names a target as its results will be named, with any preset and `auto` resolved."""
        with only_logged("A listed target cannot run"):
            target = Target.parse(name)
            if self._site.public:
                target = self._site.redact(self._site.served.find(name).target)
            elif not (target.remote or target.task):
                check = self._site.engine.models.check(target.model)
                if "@" not in name:
                    return h.span[f"{short_name(check.model)}, all its options"]
                target = check.choose(target.device, target.precision).target
            return markup.target(target, self._site.palette)
        return h.span[short_name(name)]


class FileBox:
    """An upload that survives a reload. With `shown_study`, that study's file can be reused with no new upload."""

    def __init__(self, site: Site, label: str, shown_study: Callable[[Call], Study[Any] | None] | None) -> None:
        self._shown_study = shown_study
        self.upload = gr.File(label=label, height=96, elem_classes="tp-upload")
        self.again = gr.Checkbox(label="Use the same file", visible=False, elem_classes=[markup.UNKEPT, "tp-again"])
        # A reload restores a form's text but not its files, so the upload's path is kept as text.
        self._path = markup.hidden_box("Upload")
        self.inputs = [self.upload, self.again, self._path]
        in_browser(self.upload.change, "(file) => file?.path ?? ''", self.upload, self._path, mode=EVERY)
        on(site, self._path.change, self._restore, [self._path, self.upload], [self.upload], mode=LATEST)

    def read(self, call: Call) -> Path | None:
        if call[self.upload]:
            return Path(call[self.upload])
        return _kept_file(self._shown_study(call), call) if self._shown_study and call[self.again] else None

    def offer_again(self, study: Study[Any] | None, call: Call) -> Updates:
        if file := _kept_file(study, call):
            return {self.again: gr.update(value=True, visible=True, label=f"Use {file.name} again")}
        return {self.again: gr.update(value=False, visible=False)}

    def _restore(self, call: Call) -> Updates | None:
        path = call[self._path]
        if (path or None) == call[self.upload]:
            return None
        return {self.upload: path if is_cached(path) and call.site.may_open(path, call.caller.owner) else None}


def _kept_file(study: Study[Any] | None, call: Call) -> Path | None:
    return call.engine.studies.kept_file(study.id, "file") if study else None
