"""The layout that all of the page's plots share, and the plot of tokens against time."""

import html
import json
from collections.abc import Sequence
from typing import Any

from tokenpace.engine.core.run import Run
from tokenpace.ui.web.gradio_compat.building import plot_value

# Plotly's own objects check every field, which takes longer than working the figures out. The tests check these.
Spec = dict[str, Any]
DASHES = ("solid", "dash", "dot", "dashdot", "longdash", "longdashdot")
GREY = "#8a94a0"
_GRID = "rgba(128, 138, 150, 0.25)"
# Along the frame's lower edge, where Plotly makes room for it however many rows it needs.
_LEGEND = {"orientation": "h", "traceorder": "normal", "xref": "container", "x": 0, "yref": "container", "y": 0}
_LEGEND |= {"yanchor": "bottom"}


def figure_of(traces: list[Spec], x_axis: Spec, y_axis: Spec, height: int, **layout: Any) -> Spec:
    style = {
        "height": height,
        "font": {"family": "system-ui, sans-serif"},
        "margin": {"l": 60, "r": 10, "t": 24, "b": 50},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "showlegend": True,
        "legend": _LEGEND,
        "xaxis": {"showgrid": False, "zeroline": False, "automargin": True} | x_axis,
        "yaxis": {"gridcolor": _GRID, "zerolinecolor": _GRID, "rangemode": "tozero"} | y_axis,
    }
    return {"data": traces, "layout": style | layout}


def titled(text: str) -> Spec:
    return {"title": {"text": text, "standoff": 8}}


def as_text(name: str) -> str:
    """Escapes a name, since Plotly reads a few HTML tags in any text."""
    return html.escape(name, quote=False)


def as_plot(figure: Spec) -> Any:
    return plot_value(json.dumps(figure))


def race_figure(runs: Sequence[tuple[str, str, Run]]) -> Spec:
    """Plots each named, coloured run's tokens against the time since its own work began."""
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
