"""A form that saves what is on the screen as a preset."""

from collections.abc import Callable, Sequence
from typing import Any

import gradio as gr

from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.presets import Preset
from tokenpace.ui.web.site import Site, Values
from tokenpace.ui.web.widgets import markup


def preset_form(site: Site, what: str, inputs: Sequence[Any], build: Callable[[Values], Preset]) -> Any:
    """Adds a form that saves a preset, and returns its event, so that lists can refresh after it."""
    with gr.Accordion(f"Save as a {what} preset", open=False):
        name = gr.Textbox(label=f"Name of the {what} preset", info="Commands know it by this name too", max_lines=1)
        replace = gr.Checkbox(label="Replace a preset of that name", info="Otherwise a name in use is refused")
        button = gr.Button(f"Save {what} preset", size="md")
        outcome = markup.panel()

    def save(values: Values) -> str:
        try:
            path = site.engine.presets.save(values[name].strip(), build(values), values[replace])
        except TokenpaceError as error:
            return markup.error(error)
        return markup.note(f"Saved in {path}")

    return button.click(save, {name, replace, *inputs}, outcome, **markup.QUIET)
