"""Throughput against latency as concurrency rises."""

import html
from collections.abc import Mapping, Sequence
from typing import Protocol

import plotly.graph_objects as go

from tokenpace.ui.web.plots.palette import Palette
from tokenpace.ui.web.plots.runs import styled
from tokenpace.ui.wording import common as wording


class Point(Protocol):
    @property
    def concurrency(self) -> int: ...
    @property
    def tokens_per_second(self) -> float | None: ...
    @property
    def latency_s(self) -> float | None: ...


def concurrency_figure(curves: Mapping[str, Sequence[Point]], palette: Palette) -> go.Figure:
    """`curves` is by target."""
    labels, figure = wording.short_names(curves), go.Figure()
    for target, points in curves.items():
        known = [point for point in points if point.tokens_per_second is not None and point.latency_s is not None]
        known.sort(key=lambda point: point.concurrency)
        colour = palette.colour(target)
        figure.add_scatter(
            x=[point.latency_s for point in known],
            y=[point.tokens_per_second for point in known],
            text=[f"{point.concurrency} at once" for point in known],
            textposition="top left",
            textfont={"color": colour},
            cliponaxis=False,
            name=html.escape(labels[target], quote=False),
            mode="lines+markers+text",
            marker={"symbol": palette.shape(target), "color": colour, "size": 11},
            line={"color": colour, "width": 1.5},
            hovertemplate="%{text}: %{y:.1f} tokens/s, %{x:.2f} s a request<extra></extra>",
        )
    return styled(figure, height=360).update_layout(
        xaxis={"title": {"text": "Median latency (s)", "standoff": 6}, "rangemode": "tozero"},
        yaxis_title="Throughput (tokens/s)",
    )
