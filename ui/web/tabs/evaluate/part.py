"""What the parts of the Evaluate tab have in common: the result in the middle, and the form beside it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import gradio as gr
from markupsafe import Markup
from pydantic import BaseModel

from tokenpace.engine.core.errors import InputError, StorageError, TokenpaceError
from tokenpace.engine.studies.study import Study
from tokenpace.ui.report.bench_tables import Section
from tokenpace.ui.web.site import Site
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.address import address_of
from tokenpace.ui.web.widgets.markup import QUIET
from tokenpace.ui.web.widgets.picker import Values
from tokenpace.ui.web.widgets.studies import StudyView, Updates, study_link

_FIRST_CLAUSE = re.compile(r"(?<=[.;]) (?![^(]*\))")
_SAVE_JS = """(file) => {
  if (file) Object.assign(document.createElement("a"), { href: file.url, download: file.orig_name }).click();
}"""


class Part(ABC):
    title: ClassVar[str]
    kind: ClassVar[str]
    start_label: ClassVar[str]
    labels: ClassVar[Mapping[str, str]]
    """The page's words for the request's fields and the command's flags."""
    empty: ClassVar[tuple[str, str]]
    """What it finds out, and how."""

    def __init__(self, site: Site, tab: gr.Tab, switch: gr.Radio) -> None:
        self._site, self._opened = site, [tab.select, address_of(tab).select]
        self._form: list[Any] = []
        """What is stored with a study."""
        self._unstored: list[Any] = []
        """The other inputs, which the study's drawing may set too."""
        with gr.Row(visible=switch.value == self.title, elem_classes="tp-evaluate-part") as self.frame:
            main = gr.Column(elem_classes=["tp-main", "tp-outcome"])
            side = gr.Column(elem_classes=["tp-side", "tp-form"])
        with side:
            self._start = gr.Button(self.start_label, variant="primary")
            problem = markup.panel(elem_id=f"tp-{self.kind}-problem")
            self._lay_out_form()
        with main:
            self.view = StudyView(site, tab, (self.kind,), self.labels, f"tp-{self.kind}-status", problem)
            self._result = markup.panel(markup.empty(*self.empty), elem_id=f"tp-{self.kind}")
            self._extras = self._lay_out_result()
            download = gr.DownloadButton(label="Download", elem_classes="tp-hidden")
        outputs = [self._result, *self._extras, *self._unstored]
        self.view.connect(self._form, outputs, self._show, self._live, reveal={switch: self.title})
        self.view.start_on([self._start.click], self._read, self._unstored, keep_files=True)
        saved = self._result.action(self._save, self.view.current, [download, problem], **QUIET)
        saved.then(None, download, js=_SAVE_JS, **QUIET)

    @classmethod
    def is_offered(cls, site: Site) -> bool:
        return True

    @abstractmethod
    def _lay_out_form(self) -> None: ...

    def _lay_out_result(self) -> list[Any]:
        """Components below the result's panel. Those that `_draw` leaves out are emptied or hidden."""
        return []

    @abstractmethod
    def _read(self, values: Values, visitor: gr.Request) -> BaseModel: ...

    @abstractmethod
    def _draw(self, study: Study[Any], visitor: gr.Request) -> Updates:
        """A study that has ended with a result, whole or not."""

    def _so_far(self, result: Any) -> str:
        return ""

    def _about_form(self, study: Study[Any] | None, visitor: gr.Request) -> Updates:
        return {}

    def _write(self, study: Study[Any], what: str, folder: Path) -> Path:
        """The file that a button made by `download_buttons` stands for."""
        raise InputError("There is no such download.")

    def _show(self, study: Study[Any] | None, visitor: gr.Request) -> Updates:
        blank = {extra: "" if isinstance(extra, gr.HTML) else gr.update(visible=False) for extra in self._extras}
        blank |= self._about_form(study, visitor)
        if study and not study.done:
            return blank | {self._result: ""}
        if study and study.latest is not None:
            return blank | self._draw(study, visitor)
        return blank | {self._result: self._instead(study, visitor)}

    def _instead(self, study: Study[Any] | None, visitor: gr.Request) -> str:
        """For one that ended with nothing, the way back to the last that did not."""
        earlier = self._site.engine_for(visitor).studies.list((self.kind,), limit=10) if study else []
        if last := next((status for status in earlier if status.state == "done"), None):
            return f"<p>{markup.link(f'Back to the last result: {last.title}', study_link(last))}</p>"
        return markup.empty(*self.empty)

    def _live(self, study: Study[Any]) -> Callable[[], str]:
        return lambda: "" if (result := study.latest) is None else self._so_far(result)

    def _save(self, study_id: str, visitor: gr.Request, event: gr.EventData) -> tuple[Any, str]:
        try:
            if (study := self.view.study(study_id, visitor)) is None:
                raise InputError("That result has been deleted.")
            try:
                return str(self._write(study, str(event.what), self._site.folder_for_download())), ""
            except OSError as error:
                raise StorageError(f"The download could not be written: {error.strerror}.") from error
        except TokenpaceError as error:
            return None, self.view.refusal(error)[self.view.problem]

    def _latest(self, study: Study[Any] | None) -> Any:
        if study is None or (result := study.latest) is None:
            raise InputError("That result has been deleted.")
        return result

    def _verdict(self, text: str, targets: Iterable[str] = ()) -> str:
        """Its first clause in large type."""
        headline, *rest = _FIRST_CLAUSE.split(self._shortened(text, targets), maxsplit=1)
        evidence = rest[0][:1].upper() + rest[0][1:] if rest and headline.endswith(";") else "".join(rest)
        return markup.verdict(headline.rstrip(".;") + ".", evidence)

    def _shortened(self, text: str, targets: Iterable[str]) -> str:
        for target in sorted(set(targets), key=len, reverse=True):
            text = text.replace(target, self._site.palette.name(target))
        return text

    def _table(self, section: Section, targets: Mapping[str, str]) -> str:
        """`targets` has the target of each row's name, for its colour."""
        rows = [[self._named(name, targets[name]) if name in targets else name, *rest] for name, *rest in section.rows]
        return (markup.table(section.columns, rows) if rows else "") + "".join(map(markup.note, section.lines))

    def _named(self, name: str, target: str) -> Markup:
        dot = f'<i style="background:{self._site.palette.colour(target)}"></i>'
        return Markup(f'<span class="tp-target" title="{markup.join(target)}">{dot}{markup.join(name)}</span>')


def download_buttons(labels: Mapping[str, str]) -> str:
    buttons = "".join(markup.button(label, "download", what=what) for what, label in labels.items())
    return f'<div class="tp-actions tp-downloads">{buttons}</div>'


def folded(title: str, content: str) -> str:
    """`content` is markup."""
    return f'<details class="tp-more"><summary>{markup.join(title)}</summary>{content}</details>'
