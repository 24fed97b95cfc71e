"""Keeps a tab's open item in the URL, as `#tab/item`, and its form in the browser through a reload."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote

import gradio as gr

from tokenpace.ui.web.gradio_compat.building import inputs_of
from tokenpace.ui.web.widgets import markup
from tokenpace.ui.web.widgets.calls import EVERY, in_browser

NEW_CHAT = "new:"
_FIELDS = (gr.Textbox, gr.Dropdown, gr.Checkbox, gr.CheckboxGroup, gr.Radio)


def link(tab: str, item: str = "") -> str:
    return f"#{tab.lower()}/{quote(item, safe='')}" if item else f"#{tab.lower()}"


def chat_link(target: object) -> str:
    """Returns a link that opens a new chat on the target."""
    return link("Chat", f"{NEW_CHAT}{target}")


class PageTab:
    """One tab of the page. Its `address` holds the open item, as in the URL's `#tab/item`, and a handler can set that.

    The event `address.opened` comes when the tab is first shown, after its form was restored, and when a link or Back
    leads to another item. It has `item`, and `reloaded`, which says that the restored form belongs to that item.
    """

    def __init__(self, page: gr.Blocks, tab: gr.Tab) -> None:
        self.page, self.select, self._tab = page, tab.select, tab
        name = str(tab.id).lower()
        self.address = markup.widget(
            "Address", ["mounted", "opened"], "", "", elem_id=f"tp-address-{name}", elem_classes="tp-hidden", tab=name
        )
        self.shown = [tab.select, self.address.select]
        """These events come when the tab is shown. The second is for the tab that the page starts on."""

    def keep_form(self) -> None:
        """Makes the tab's form survive a reload. Call it once the tab is built."""
        used, title = inputs_of(self.page), self._tab.id
        named = named_fields(control for control in _within(self._tab) if control in used)
        controls = list(named.values())
        fields = [[name, _choices(c), _marked(c, f"tp-box-{title}-{n}")] for n, (name, c) in enumerate(named.items())]
        restore = f"(...values) => tokenpace.restoreForm({json.dumps(title)}, {json.dumps(fields)}, values)"
        # The address is an output too: a frame after a tab is first drawn, Gradio undoes what only a script has set.
        restored = in_browser(self.address.mounted, restore, controls, [*controls, self.address])
        in_browser(restored.then, f"() => tokenpace.restored({json.dumps(self.address.elem_id)})")
        save = f"(...values) => tokenpace.saveForm({json.dumps(title)}, values)"
        in_browser([control.change for control in controls], save, controls, mode=EVERY)


def named_fields(controls: Iterable[Any]) -> dict[str, Any]:
    """Names a form's controls by label and count, as in "Upload 2", so that stored values survive layout changes."""
    labels, fields = Counter[str](), {}
    for control in filter(_is_kept, dict.fromkeys(controls)):
        labels[label := str(control.label)] += 1
        fields[f"{label} {labels[label]}"] = control
    return fields


def accepts(control: Any, value: Any) -> bool:
    """Says whether a control can show a stored value. A dropdown may have stopped offering it."""
    offered = _choices(control)
    return offered is None or all(one in offered for one in (value if isinstance(value, list) else [value]))


def _choices(control: Any) -> list[Any] | None:
    """Returns the only values that Gradio accepts for a control, or None if it accepts any."""
    if getattr(control, "allow_custom_value", False) or not hasattr(control, "choices"):
        return None
    return [value for _, value in control.choices]


def _is_kept(control: Any) -> bool:
    classes = control.elem_classes or ()
    return markup.KEPT in classes or (isinstance(control, _FIELDS) and markup.UNKEPT not in classes)


def _marked(control: Any, mark: str) -> str | None:
    """Gives a text box a CSS class, by which the page's script finds it."""
    if not isinstance(control, gr.Textbox):
        return None
    control.elem_classes = [*(control.elem_classes or ()), mark]
    return mark


def _within(block: Any) -> Iterator[Any]:
    for child in getattr(block, "children", ()):
        yield child
        yield from _within(child)
