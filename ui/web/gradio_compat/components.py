"""What Gradio knows of a page's components."""

from typing import Any

import gradio as gr


def inputs_of(page: gr.Blocks) -> set[Any]:
    """Every component that some listener reads."""
    return {control for listener in page.fns.values() for control in listener.inputs}
