"""What all plots share, and the tokens of a few runs against time."""

import html
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tokenpace.engine.core.run import Run
from tokenpace.ui.web.gradio_compat.plots import plot_value

if TYPE_CHECKING:
    import plotly.graph_objects as go

# Plotly's own objects check every field, which takes longer than working the figures out. The tests check these.
Spec = dict[str, Any]
DASHES = ("solid", "dash", "dot", "dashdot", "longdash", "longdashdot")
GREY = "#8a94a0"
_GRID = "rgba(128, 138, 150, 0.25)"
_LAYOUT: Spec = {
    "font": {"family": "system-ui, sans-serif"},
    "margin": {"l": 60, "r": 10, "t": 30, "b": 50},
    "paper_bgcolor": "rgba(0,0,0,0)",
    "plot_bgcolor": "rgba(0,0,0,0)",
    "showlegend": True,
    "legend": {"orientation": "h", "y": -0.25, "yanchor": "top", "x": 0, "traceorder": "normal"},
    "xaxis": {"showgrid": False, "zeroline": False},
    "yaxis": {"gridcolor": _GRID, "zerolinecolor": _GRID, "rangemode": "tozero"},
}


def styled(figure: "go.Figure", height: int) -> "go.Figure":
    return figure.update_layout(_LAYOUT, template="none", height=height)


def figure_of(traces: list[Spec], x_axis: Spec, y_axis: Spec, height: int, **layout: Any) -> Spec:
    axes = {"xaxis": _LAYOUT["xaxis"] | {"automargin": True} | x_axis, "yaxis": _LAYOUT["yaxis"] | y_axis}
    # Along the frame's lower edge, where Plotly makes room for it however many rows it needs.
    legend = _LAYOUT["legend"] | {"yref": "container", "y": 0, "yanchor": "bottom", "xref": "container"}
    margin = _LAYOUT["margin"] | {"t": 24}
    return {"data": traces, "layout": _LAYOUT | axes | {"height": height, "legend": legend, "margin": margin} | layout}


def titled(text: str) -> Spec:
    return {"title": {"text": text, "standoff": 8}}


def as_text(name: str) -> str:
    """Plotly reads a few HTML tags in any text."""
    return html.escape(name, quote=False)


def as_plot(figure: Spec) -> Any:
    return plot_value(json.dumps(figure))


def race_figure(runs: Sequence[tuple[str, str, Run]]) -> Spec:
    """Each is a name, a colour and a run, which is on its own clock from the start of its work."""
    traces = [
        {
            "type": "scatter",
            "x": [0, *run.token_times_s],
            "y": list(range(len(run.token_times_s) + 1)),
            "name": as_text(name),
            "mode": "lines",
            "line": {"color": colour, "dash": dash, "shape": "hv"},
            "hovertemplate": "Token %{y} at %{x:.3f} s<extra></extra>",
        }
        for (name, colour, run), dash in zip(runs, DASHES, strict=False)
    ]
    return figure_of(traces, titled("Time (s)"), titled("Tokens written"), 320, showlegend=len(traces) > 1)
