"""Pure functions from groups of runs to Plotly figures."""

import html
import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any

import numpy as np
import plotly.graph_objects as go
from gradio.components.plot import PlotData

from tokenpace.engine.core.run import Run
from tokenpace.engine.history.overview import Group
from tokenpace.engine.history.series import WARM
from tokenpace.engine.history.timings import Figure
from tokenpace.ui.web.plots.palette import SHAPES
from tokenpace.ui.web.plots.runs import styled

# Plotly's own objects check every field, which takes longer than working the figures out. The tests check these.
Spec = dict[str, Any]
BINS = 20  # marks for each group, at most
NAMED_GROUPS = 3  # with more, a legend has room only for their numbers
_AXES = {"decode_tps": ("Decode (tokens/s)", 1, "tokens/s"), "ttft_s": ("First token (ms)", 1000, "ms")}
_DASHES = ("solid", "dash", "dot", "dashdot")


@dataclass(frozen=True)
class Plotted:
    """A group, with the number that it has in the table."""

    number: int
    name: str
    colour: str
    group: Group

    @property
    def label(self) -> str:
        # Plotly reads a few HTML tags in any text.
        return html.escape(f"{self.number}: {self.name} ({self.group.condition})", quote=False)

    def known(self, along: str, figure: Figure) -> tuple[np.ndarray, np.ndarray]:
        values = self.group.values(figure)
        known = ~np.isnan(values)
        return self.group.values(along)[known], values[known] * _AXES[figure][1]


def trend_figure(groups: Sequence[Plotted], figure: Figure) -> Spec:
    traces = _spread_traces(groups, "created_at", figure, "%{x|%Y-%m-%d %H:%M}")
    for trace in traces:
        trace["x"] = [datetime.fromtimestamp(x / 1e6).isoformat(timespec="milliseconds") for x in trace["x"]]
    return _figure(traces, "Date", _AXES[figure][0], {"type": "date"})


def prompt_length_figure(groups: Sequence[Plotted]) -> Spec:
    traces = _spread_traces(groups, "prompt_tokens", "ttft_s", "%{x:,.0f} tokens in")
    return _figure(traces, "Prompt (tokens)", _AXES["ttft_s"][0], {"rangemode": "tozero"})


def distribution_figure(groups: Sequence[Plotted], figure: Figure) -> Spec:
    traces = []
    for one in groups:
        if len(values := one.known("created_at", figure)[1]):
            parts = np.percentile(values, [5, 25, 50, 75, 95]).tolist()
            names = ("lowerfence", "q1", "median", "q3", "upperfence")
            traces.append(
                {"type": "box", "x": [str(one.number)], "name": one.label, "line": {"color": one.colour, "width": 1.5}}
                | {name: [part] for name, part in zip(names, parts, strict=True)}
                | ({} if one.group.condition == WARM else {"fillcolor": "rgba(0,0,0,0)"})
                | {"yhoverformat": ".1f"}
            )
    return _figure(traces, "Group", _AXES[figure][0], {"type": "category"}, legend=False)


def timeline_figure(runs: Sequence[tuple[str, Run]], colour: str) -> Spec:
    traces = [
        {
            "x": [0, *run.token_times_s],
            "y": list(range(len(run.token_times_s) + 1)),
            "name": name,
            "mode": "lines",
            "line": {"color": colour, "dash": dash, "shape": "hv"},
            "hovertemplate": "Token %{y} at %{x:.3f} s<extra></extra>",
        }
        for (name, run), dash in zip(runs, _DASHES, strict=False)
    ]
    return _figure(traces, "Time (s)", "Tokens", {}, legend=len(traces) > 1)


def _spread_traces(groups: Sequence[Plotted], along: str, figure: Figure, x_format: str) -> list[Spec]:
    traces = []
    for one in groups:
        x, y = one.known(along, figure)
        if not len(x):
            continue
        centres, (low, median, high), sizes = _spread(x.astype("i8"), y)
        warm, place = one.group.condition == WARM, one.number - 1
        bars = {"array": (high - median).tolist(), "arrayminus": (median - low).tolist(), "width": 0, "thickness": 1}
        traces.append(
            {
                "x": centres.tolist(),
                "y": median.tolist(),
                "error_y": bars | {"color": one.colour},
                "customdata": sizes.tolist(),
                "name": one.label if len(groups) <= NAMED_GROUPS else str(one.number),
                "meta": one.label,
                "mode": "lines+markers" if warm and along == "created_at" else "markers",
                "marker": {"symbol": SHAPES[place % len(SHAPES)] + ("" if warm else "-open"), "color": one.colour},
                "line": {"color": one.colour, "width": 1.5, "dash": _DASHES[place % len(_DASHES)]},
                "hovertemplate": f"%{{meta}}<br>{x_format}<br>%{{y:.1f}} {_AXES[figure][2]}, "
                "the median of %{customdata:,}<extra></extra>",
            }
        )
    return traces


def _spread(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each stretch of x that has runs: their mean x, the 10th, 50th and 90th percentile of y, and their number."""
    distinct, bins = np.unique(x, return_inverse=True)
    if len(distinct) > BINS:
        bins = (x - distinct[0]) * BINS // (distinct[-1] - distinct[0] + 1)
    by_value = np.argsort(y)
    ordered = y[by_value[np.argsort(bins[by_value].astype("i1"), kind="stable")]]
    sizes, sums = np.bincount(bins), np.bincount(bins, x)
    sizes, sums = sizes[sizes > 0], sums[sizes > 0]
    ranks = np.cumsum(sizes) - sizes + np.outer([0.1, 0.5, 0.9], sizes - 1)
    return sums / sizes, np.interp(ranks, np.arange(len(y)), ordered), sizes


def as_plot(figure: Spec) -> PlotData:
    return PlotData(type="plotly", plot=json.dumps(figure))


def _figure(traces: list[Spec], x_title: str, y_title: str, x_axis: Spec, legend: bool = True) -> Spec:
    style = _style()
    axes = {
        "xaxis": style["xaxis"] | x_axis | {"title": {"text": x_title, "standoff": 6}},
        "yaxis": style["yaxis"] | {"title": {"text": y_title}},
    }
    # Room for the legend from the start, or Plotly draws everything a second time to make it.
    room = {"margin": style["margin"] | {"b": 120}, "legend": style["legend"] | {"y": -0.3}} if legend else {}
    return {"data": traces, "layout": style | axes | room | {"showlegend": legend}}


@cache
def _style() -> Spec:
    return styled(go.Figure(), height=360).to_dict()["layout"]
