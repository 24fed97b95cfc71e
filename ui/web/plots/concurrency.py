"""Throughput against latency as concurrency rises."""

from collections.abc import Sequence

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.studies.batch.results import ConcurrencyPoint
from tokenpace.ui.web.plots.runs import Spec, as_text, figure_of, titled


def concurrency_figure(target: str, points: Sequence[ConcurrencyPoint], palette: Palette) -> Spec:
    known = [point for point in points if point.tokens_per_second is not None and point.latency_s is not None]
    known.sort(key=lambda point: point.concurrency)
    colour = palette.colour(target)
    trace = {
        "type": "scatter",
        "x": [point.latency_s for point in known],
        "y": [point.tokens_per_second for point in known],
        "text": [f"{point.concurrency} at once" for point in known],
        "textposition": "top left",
        "textfont": {"color": colour},
        "cliponaxis": False,
        "name": as_text(palette.name(target)),
        "mode": "lines+markers+text",
        "marker": {"symbol": palette.shape(target), "color": colour, "size": 11},
        "line": {"color": colour, "width": 1.5},
        "hovertemplate": "%{text}: %{y:.1f} tokens/s, %{x:.2f} s a request<extra></extra>",
    }
    latency = titled("Median latency (s)") | {"rangemode": "tozero"}
    return figure_of([trace], latency, titled("Throughput (tokens/s)"), 360)
