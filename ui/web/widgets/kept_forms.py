"""Forms that survive a reload. Each tab of the browser keeps its own, and the server sees none of it."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import gradio as gr

from tokenpace.ui.web.gradio_compat.building import inputs_of
from tokenpace.ui.web.widgets.address import address_of
from tokenpace.ui.web.widgets.markup import QUIET

UNKEPT = "tp-unkept"
"""A control with this CSS class is not restored after a reload."""
KEPT = "tp-kept"
"""An HTML component with this CSS class has its value restored like any field's."""
_KINDS = (gr.Textbox, gr.Dropdown, gr.Checkbox, gr.CheckboxGroup, gr.Radio, gr.Slider, gr.Number)


def keep_form(page: gr.Blocks, tab: gr.Tab) -> None:
    """Makes a tab's form survive a reload. Call it once the tab is built."""
    used = inputs_of(page)
    named, address = named_fields(c for c in _within(tab) if c in used), address_of(tab)
    controls = list(named.values())
    fields = [[name, choices_of(c), _marked(c, f"tp-box-{tab.id}-{n}")] for n, (name, c) in enumerate(named.items())]
    restore = f"(...values) => tokenpace.restoreForm({json.dumps(tab.id)}, {json.dumps(fields)}, values)"
    # The address is an output too: a frame after a tab is first drawn, Gradio undoes what only a script has set.
    restored = address.mounted(None, controls, [*controls, address], js=restore, **QUIET)
    restored.then(None, js=f"() => tokenpace.restored({json.dumps(address.elem_id)})", **QUIET)
    if controls:
        save = f"(...values) => tokenpace.saveForm({json.dumps(tab.id)}, values)"
        gr.on([control.change for control in controls], None, controls, js=save, trigger_mode="multiple", **QUIET)


def named_fields(controls: Iterable[Any]) -> dict[str, Any]:
    """Returns the controls that hold a form's values, by label, so that an upgrade puts no value in the wrong box."""
    labels, fields = Counter[str](), {}
    for control in filter(_is_kept, dict.fromkeys(controls)):
        labels[label := str(control.label)] += 1
        fields[f"{label} {labels[label]}"] = control
    return fields


def _is_kept(control: Any) -> bool:
    classes = control.elem_classes or ()
    return KEPT in classes or (isinstance(control, _KINDS) and UNKEPT not in classes)


def _marked(control: Any, mark: str) -> str | None:
    """Gives a text box a class, by which the page's script knows it."""
    if not isinstance(control, gr.Textbox):
        return None
    control.elem_classes = [*(control.elem_classes or ()), mark]
    return mark


def _within(block: Any) -> Iterator[Any]:
    for child in getattr(block, "children", ()):
        yield child
        yield from _within(child)


def choices_of(control: Any) -> list[Any] | None:
    """Returns the only values that Gradio accepts for a control, or None if it accepts any."""
    if getattr(control, "allow_custom_value", False) or not hasattr(control, "choices"):
        return None
    return [value for _, value in control.choices]
