"""Pure functions from a benchmark's charts, and from advice, to Plotly figures."""

import html
from collections import Counter

import plotly.graph_objects as go

from tokenpace.engine.core.statistics import Interval
from tokenpace.engine.core.units import format_rate, format_size
from tokenpace.engine.studies.advice.spec import Advice
from tokenpace.engine.studies.bench.charts import Chart
from tokenpace.engine.studies.quality.drift import NEGLIGIBLE_KL, format_kl
from tokenpace.ui.web.plots.palette import Palette
from tokenpace.ui.web.plots.runs import styled
from tokenpace.ui.wording import common as wording

_DASHES = ("solid", "dash", "dot", "dashdot", "longdash")
_PATTERNS = ("", "/", ".", "x", "-", "\\")


def chart_figure(chart: Chart, palette: Palette) -> go.Figure:
    figure, short, seen = go.Figure(), wording.short_names({line.target for line in chart.lines}), Counter[str]()
    for number, line in enumerate(chart.lines):
        colour = palette.colour(line.target)
        common = {
            "x": [_text(point.x) if isinstance(point.x, str) else point.x for point in line.points],
            "y": [point.y for point in line.points],
            "error_y": _errors([(point.y, point.interval) for point in line.points]),
            "name": _text(line.name.replace(line.target, short[line.target], 1)),
            "hovertemplate": "%{y:.4g}<extra></extra>",
        }
        if chart.categories:
            figure.add_bar(**common, marker={"color": colour, "pattern_shape": _PATTERNS[number % len(_PATTERNS)]})
        else:
            figure.add_scatter(
                **common,
                mode="lines+markers+text",
                text=[point.note for point in line.points],
                textposition="top left",
                cliponaxis=False,
                marker={"symbol": palette.shape(line.target), "size": 10},
                line={"color": colour, "dash": _DASHES[seen[line.target] % len(_DASHES)]},
            )
        seen[line.target] += 1
    axis = {"type": "category"} if chart.categories else {"rangemode": "tozero"}
    return styled(figure, height=340 + 20 * len(chart.lines)).update_layout(
        title={"text": chart.title, "x": 0.02, "y": 0.98, "font_size": 15},
        xaxis={"title": {"text": chart.x_title, "standoff": 6}, **axis},
        yaxis_title=chart.y_title,
    )


def advice_figure(advice: Advice, palette: Palette) -> go.Figure:
    measured = [candidate for candidate in advice.candidates if candidate.measured]
    figure, short = go.Figure(), wording.short_names({candidate.target for candidate in measured})
    most_memory = max((candidate.memory_bytes or 0 for candidate in measured), default=0) or 1
    for candidate in measured:
        colour, loss = palette.colour(candidate.target), candidate.kl_mean or 0
        won = candidate.target == advice.recommended
        notes = {"recommended": won, "unbeaten": candidate.unbeaten, "excluded": bool(candidate.excluded_by)}
        marks = ", ".join(note for note, applies in notes.items() if applies)
        sizes = f"{format_size(candidate.memory_bytes)} memory, {format_size(candidate.disk_bytes)} disk"
        name = _text(short[candidate.target])
        figure.add_scatter(
            x=[max(loss, NEGLIGIBLE_KL)],
            y=[candidate.decode_tps],
            error_y=_errors([(candidate.decode_tps or 0, candidate.decode_ci95)]),
            name=f"{name}<br>{sizes}",
            mode="markers+text",
            text=["<b>recommended</b>" if won else ""],
            textposition="top center",
            cliponaxis=False,
            hovertext=f"{name}<br>{format_rate(candidate.decode_tps)}, KL {format_kl(loss)}<br>{sizes}<br>{marks}",
            hoverinfo="text",
            marker={
                "symbol": palette.shape(candidate.target) + ("" if candidate.unbeaten else "-open"),
                "size": 10 + 20 * ((candidate.memory_bytes or 0) / most_memory) ** 0.5,
                "color": colour,
                "opacity": 0.4 if candidate.excluded_by else 1,
                "line": {"width": 2, "color": colour},
            },
        )
    return styled(figure, height=400 + 22 * len(measured)).update_layout(
        xaxis={
            "title": {"text": "Quality loss against its own reference (KL)", "standoff": 6},
            "type": "log",
            "tickvals": [NEGLIGIBLE_KL, 0.001, 0.01, 0.1, 1, 10],
            "ticktext": [f"≤{NEGLIGIBLE_KL}", "0.001", "0.01", "0.1", "1", "10"],
        },
        yaxis_title="Decode (tokens/s)",
    )


def _errors(points: list[tuple[float, Interval | None]]) -> dict[str, object]:
    above = [interval and interval[1] - y for y, interval in points]
    below = [interval and y - max(interval[0], 0) for y, interval in points]
    return {"array": above, "arrayminus": below, "color": "#8a94a0", "thickness": 1.5}


def _text(text: str) -> str:
    """Plotly reads a few HTML tags in any text."""
    return html.escape(text, quote=False)
