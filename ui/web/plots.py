"""Pure functions from runs to the Plotly figures of History and Compare."""

import html
import json
import math
from collections.abc import Callable, Sequence
from datetime import datetime, tzinfo
from typing import Any

from tokenpace.engine.core.appearance import SHAPES, Palette
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.units import count
from tokenpace.engine.history.timeline import Line, Timeline, TimelinePoint
from tokenpace.engine.history.timings import Figure
from tokenpace.ui.web.gradio_compat.building import plot_value
from tokenpace.ui.wording import history as phrases

# Figures are plain dicts, since Plotly's classes validate every field, which is slow. The tests validate them.
Spec = dict[str, Any]
DASHES = ("solid", "dash", "dot", "dashdot", "longdash", "longdashdot")
GREY = "#8a94a0"
_GRID = "rgba(128, 138, 150, 0.25)"
# Along the frame's lower edge, where Plotly makes room for it however many rows it needs.
_LEGEND = {"orientation": "h", "traceorder": "normal", "xref": "container", "x": 0, "yref": "container", "y": 0}
_LEGEND |= {"yanchor": "bottom"}
MAX_TICKS, AXIS_CHARACTERS = 5, 42  # as many as fit on a phone
LOGARITHMIC_FROM = 30  # the first-token axis is logarithmic if its values span more than this factor
CROWDED_POINTS = 100  # with more points, markers are smaller, and error bars are shown for two lines at most
_AXES = {"decode_tps": ("Tokens/s", 1), "ttft_s": ("Milliseconds", 1000)}
_SHADE = "rgba(128, 138, 150, 0.12)"
# Drawn around or over a point where most of its runs had the condition: the symbol, and how much larger it is.
_OVERLAYS = {"cold": ("circle-open", 9), "contended": ("x-thin-open", 5), "unusual": ("square-open", 9)}
_HOVER = "%{text}<extra></extra>"
_BATCH_SYMBOL = "cross"
_UNUSUAL = ("threads=", "no-kv-cache", "branch", "estimated", "failed")


def as_plot(figure: Spec) -> Any:
    return plot_value(json.dumps(figure))


def race_figure(runs: Sequence[tuple[str, str, Run]]) -> Spec:
    """Plots each named, coloured run's tokens against the time since its own work began."""
    traces = [
        {
            "type": "scatter",
            "x": [0, *run.token_times_s],
            "y": list(range(len(run.token_times_s) + 1)),
            "name": _as_text(name),
            "mode": "lines",
            "line": {"color": colour, "dash": dash, "shape": "hv"},
            "hovertemplate": "Token %{y} at %{x:.3f} s<extra></extra>",
        }
        for (name, colour, run), dash in zip(runs, DASHES, strict=False)
    ]
    return _figure_of(traces, _titled("Time (s)"), _titled("Tokens written"), 320, showlegend=len(traces) > 1)


def trend_figure(timeline: Timeline, figure: Figure, palette: Palette, zone: tzinfo | None) -> Spec:
    moments = [moment.astimezone(zone) for moment in timeline.steps]
    points = [line.by_step[figure] for line in timeline.lines]
    traces = _traces(
        timeline.lines, points, figure, palette, lambda p: p.place, lambda p: f"{moments[p.place]:%Y-%m-%d %H:%M}"
    )
    if figure == "decode_tps":
        traces += _batch_traces(timeline, palette, moments)
    ticks = _ticks(timeline)
    margin = 0.5 + len(moments) / 50
    x_axis = {
        "range": [-margin, len(moments) - 1 + margin],
        "tickvals": ticks,
        "ticktext": [_tick_text(moments[step], moments[-1].year) for step in ticks],
        "tickangle": 0,
        "ticks": "outside",
        "tickcolor": GREY,
    }
    return _figure_of(traces, x_axis, _y_axis(figure, points), _height(timeline), **_visit_marks(timeline))


def prompt_length_figure(timeline: Timeline, palette: Palette) -> Spec:
    points = [line.first_token_by_length for line in timeline.lines]
    traces = _traces(timeline.lines, points, "ttft_s", palette, lambda point: point.prompt_tokens)
    x_axis = _titled("Prompt (tokens)") | {"rangemode": "tozero"}
    return _figure_of(traces, x_axis, _y_axis("ttft_s", points), _height(timeline))


def distribution_figure(timeline: Timeline, palette: Palette) -> Spec:
    parts = ("lowerfence", "q1", "median", "q3", "upperfence")
    traces = [
        {"type": "box", "x": [place], "name": _line_name(line, palette), "yhoverformat": ".1f"}
        | {"line": {"color": palette.colour(line.target), "width": 1.5}}
        | {part: [value] for part, value in zip(parts, line.throughput_spread, strict=True)}
        for place, line in enumerate(timeline.lines)
        if line.throughput_spread
    ]
    return _figure_of(traces, {"showticklabels": False}, _titled(_AXES["decode_tps"][0]), _height(timeline))


def _figure_of(traces: list[Spec], x_axis: Spec, y_axis: Spec, height: int, **layout: Any) -> Spec:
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


def _titled(text: str) -> Spec:
    return {"title": {"text": text, "standoff": 8}}


def _as_text(name: str) -> str:
    """Escapes a name, since Plotly reads a few HTML tags in any text."""
    return html.escape(name, quote=False)


def _line_name(line: Line, palette: Palette) -> str:
    return _as_text(palette.name(line.target) + (f" on {line.machine[:6]}" if line.machine else ""))


def _traces(
    lines: Sequence[Line],
    points: Sequence[Sequence[TimelinePoint]],
    figure: Figure,
    palette: Palette,
    x_of: Callable[[TimelinePoint], int],
    when: Callable[[TimelinePoint], str] | None = None,
) -> list[Spec]:
    """Returns each target's traces and the legend. With `when`, the points are a time series, joined by a line."""
    scale, everywhere, traces = _AXES[figure][1], [point for each in points for point in each], []

    crowded = len(everywhere) > CROWDED_POINTS

    def size(point: TimelinePoint) -> float:
        by_length = figure == "ttft_s" and when  # a longer prompt takes longer to read
        return round((min(22, 6 + math.sqrt(point.prompt_tokens) / 3) if by_length else 9) / (1 + crowded), 1)

    def placed(chosen: Sequence[TimelinePoint]) -> Spec:
        return {"type": "scatter", "x": [x_of(p) for p in chosen], "y": [p.median * scale for p in chosen]}

    for number, (line, own) in enumerate(zip(lines, points, strict=True)):
        if not own:
            continue
        name, colour, shape = _line_name(line, palette), palette.colour(line.target), palette.shape(line.target)
        twins = sum(other.target == line.target for other in lines[:number])
        shape = SHAPES[(SHAPES.index(shape) + 2 * twins) % len(SHAPES)]
        look = {
            "mode": "lines+markers" if when else "markers",
            "line": {"color": colour, "width": 1.2 if crowded else 2, "dash": DASHES[twins % len(DASHES)]},
            "legendgroup": name,
        }
        marker = {"symbol": shape, "color": colour, "size": 9, "opacity": 1, "line": {"width": 1.5, "color": colour}}
        traces.append(_key(name, marker) | look)
        each_marker = {"symbol": [shape + "-open" * _mostly(p, "cached") for p in own], "size": [size(p) for p in own]}
        bars = {"visible": not crowded or len(lines) <= 2, "width": 0, "thickness": 1, "color": colour}
        bars["array"] = [(p.high - p.median) * scale for p in own]
        bars["arrayminus"] = [(p.median - p.low) * scale for p in own]
        about = ["<br>".join([name, *([when(p)] if when else []), *_describe(p, figure)]) for p in own]
        marks = {"name": name, "showlegend": False, "marker": marker | each_marker, "error_y": bars}
        traces.append(placed(own) | look | marks | {"text": about, "hovertemplate": _HOVER})
        for mark, (symbol, more) in _OVERLAYS.items():
            if marked := [point for point in own if _mostly(point, mark)]:
                over = _grey(symbol) | {"size": [size(point) + more / (1 + crowded) for point in marked]}
                quiet = {"mode": "markers", "hoverinfo": "skip", "showlegend": False, "legendgroup": name}
                traces.append(placed(marked) | quiet | {"marker": over, "meta": mark})
    symbols = {"cached": ("circle-open", 0)} | _OVERLAYS
    return traces + [
        _key(phrases.PLOT_MARKS[mark], _grey(symbol) | {"size": 7 + more})
        for mark, (symbol, more) in symbols.items()
        if any(_mostly(point, mark) for point in everywhere)
    ]


def _batch_traces(timeline: Timeline, palette: Palette, moments: Sequence[datetime]) -> list[Spec]:
    """Marks each batch once, at its total throughput, and off the line of replies that ran alone."""
    traces = []
    for line in timeline.lines:
        name = _line_name(line, palette)
        marker = {"symbol": _BATCH_SYMBOL, "size": 14, "color": palette.colour(line.target)}
        about = [
            f"{name}<br>{moments[point.place]:%Y-%m-%d %H:%M}<br><b>{phrases.FORMATS['decode_tps'](point.median)}</b> "
            f"in all, for a batch of {point.runs:,}"
            for point in line.batches
        ]
        placed = {"x": [point.place for point in line.batches], "y": [point.median for point in line.batches]}
        named = {"meta": "batch", "legendgroup": name, "showlegend": not line.by_step["decode_tps"]}
        hover = {"text": about, "hovertemplate": _HOVER}
        traces += [_key(name, marker) | placed | named | hover] * bool(line.batches)
    return traces and [*traces, _key(phrases.PLOT_MARKS["batch"], _grey(_BATCH_SYMBOL) | {"size": 11})]


def _key(name: str, marker: Spec) -> Spec:
    """Returns a trace that is only an entry in the legend. A real trace's entry would look like its first point."""
    return {"type": "scatter", "x": [None], "y": [None], "mode": "markers", "name": name, "marker": marker}


def _grey(symbol: str) -> Spec:
    return {"symbol": symbol, "color": GREY, "opacity": 1, "line": {"width": 1.5, "color": GREY}}


def _mostly(point: TimelinePoint, mark: str) -> bool:
    names = _UNUSUAL if mark == "unusual" else mark
    return 2 * sum(runs for name, runs in point.conditions.items() if name.startswith(names)) > point.runs


def _describe(point: TimelinePoint, figure: Figure) -> list[str]:
    show, prompt = phrases.FORMATS[figure], count(point.prompt_tokens, "token")
    words = {_as_text(phrases.condition_word(name)): runs for name, runs in point.conditions.items()}
    if point.runs == 1:
        return [f"<b>{show(point.median)}</b>, a prompt of {prompt}", *words]
    return [
        f"<b>{show(point.median)}</b>, the median of {point.runs:,} runs",
        f"8 in 10 from {show(point.low)} to {show(point.high)}",
        f"prompts of about {prompt}",
        *(f"{word}: {runs:,}" for word, runs in words.items()),
    ]


def _y_axis(figure: Figure, points: Sequence[Sequence[TimelinePoint]]) -> Spec:
    medians = [point.median for each in points for point in each]
    if figure == "ttft_s" and medians and 0 < min(medians) * LOGARITHMIC_FROM < max(medians):
        values = [factor * 10**power for power in range(7) for factor in (1, 3)]
        return _titled(f"{_AXES[figure][0]}, logarithmic") | {"type": "log", "tickvals": values, "tickformat": ","}
    return _titled(_AXES[figure][0]) | {"tickformat": ","}


def _ticks(timeline: Timeline) -> list[int]:
    """Chooses the x axis's ticks: the start of each visit first, and then other runs, wherever there is room."""
    steps, ticks = range(len(timeline.steps)), list[int]()
    for step in [*(band.steps.start for band in timeline.bands), *steps]:
        if all(abs(step - tick) >= len(steps) / MAX_TICKS for tick in ticks):
            ticks.append(step)
    return sorted(ticks)


def _tick_text(moment: datetime, last_year: int) -> str:
    return f"{moment:%b %d<br>{'%H:%M' if moment.year == last_year else '%Y'}}"


def _visit_marks(timeline: Timeline) -> Spec:
    """Returns the layout that shades every other visit to Tokenpace, and names each where there is room."""
    shapes, names, before = [], [], 0
    for place, band in enumerate(timeline.bands):
        start, end = band.steps.start - 0.5, band.steps.stop - 0.5
        if place % 2 == len(timeline.bands) % 2:
            area = {"x0": start, "x1": end, "yref": "paper", "y0": 0, "y1": 1}
            shapes.append({"type": "rect", "fillcolor": _SHADE, "line": {"width": 0}, "layer": "below"} | area)
        text = f"visit {before + 1:,}" if band.visits == 1 else f"visits 1 to {band.visits:,}"
        if len(band.steps) / len(timeline.steps) >= len(text) / AXIS_CHARACTERS:
            above = {"x": (start + end) / 2, "yref": "paper", "y": 1, "yanchor": "bottom"}
            names.append({"text": text, "showarrow": False, "font": {"size": 11}} | above)
        before += band.visits
    return {"shapes": shapes, "annotations": names}


def _height(timeline: Timeline) -> int:
    return 380 + 20 * len(timeline.lines)
