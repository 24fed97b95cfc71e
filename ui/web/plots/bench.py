"""Pure functions from a benchmark's charts, and from advice, to Plotly figures."""

from collections import Counter

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.statistics import Interval
from tokenpace.engine.core.units import format_rate, format_seconds, format_size
from tokenpace.engine.measures.kl import NEGLIGIBLE_KL, format_kl
from tokenpace.engine.studies.advice.results import Advice, AdviceCandidate
from tokenpace.ui.report.bench_charts import Chart
from tokenpace.ui.web.plots.runs import Spec, as_text, figure_of, titled

_DASHES = ("solid", "dash", "dot", "dashdot", "longdash")
_PATTERNS = ("", "/", ".", "x", "-", "\\")


def chart_figure(chart: Chart, palette: Palette) -> Spec:
    traces, seen = [], Counter[str]()
    for number, line in enumerate(chart.lines):
        colour = palette.colour(line.target)
        trace: Spec = {
            "x": [as_text(point.x) if isinstance(point.x, str) else point.x for point in line.points],
            "y": [point.y for point in line.points],
            "error_y": _errors([(point.y, point.interval) for point in line.points]),
            "name": as_text(line.name.replace(line.target, palette.name(line.target), 1)),
            "hovertemplate": "%{y:.4g}<extra></extra>",
        }
        if chart.categories:
            trace |= {
                "type": "bar",
                "marker": {"color": colour, "pattern": {"shape": _PATTERNS[number % len(_PATTERNS)]}},
            }
        else:
            trace |= {
                "mode": "lines+markers+text",
                "text": [point.note for point in line.points],
                "textposition": "top left",
                "cliponaxis": False,
                "marker": {"symbol": palette.shape(line.target), "size": 10},
                "line": {"color": colour, "dash": _DASHES[seen[line.target] % len(_DASHES)]},
            }
        traces.append(trace)
        seen[line.target] += 1
    x_axis = titled(chart.x_title) | ({"type": "category"} if chart.categories else {"rangemode": "tozero"})
    title = {"text": f"{chart.title}: means, 95% intervals", "x": 0.02, "y": 0.98, "font": {"size": 13}}
    return figure_of(traces, x_axis, titled(chart.y_title), 280 + 20 * len(chart.lines), title=title)


def advice_figure(advice: Advice, palette: Palette) -> Spec:
    """Every runtime of a model stands against the same reference."""
    measured = [candidate for candidate in advice.candidates if candidate.measured]
    most_memory = max((candidate.memory_bytes or 0 for candidate in measured), default=0) or 1
    traces = [_option(candidate, advice, palette, most_memory) for candidate in measured]
    x_axis = titled("Drift from its own reference (KL)") | {
        "type": "log",
        "tickvals": [NEGLIGIBLE_KL, 0.001, 0.01, 0.1, 1, 10],
        "ticktext": [f"≤{NEGLIGIBLE_KL}", "0.001", "0.01", "0.1", "1", "10"],
    }
    return figure_of(traces, x_axis, titled("Whole reply (s)"), 320 + 12 * len(measured))


def _option(candidate: AdviceCandidate, advice: Advice, palette: Palette, most_memory: int) -> Spec:
    colour, loss, name = (
        palette.colour(candidate.target),
        candidate.kl_mean or 0,
        as_text(palette.name(candidate.target)),
    )
    chosen = candidate.target in (advice.best_of_each.values() or [advice.recommended])
    figures = f"{format_seconds(candidate.reply_s)}, {format_rate(candidate.decode_tps)}, KL {format_kl(loss)}"
    return {
        "x": [max(loss, NEGLIGIBLE_KL)],
        "y": [candidate.reply_s],
        "error_y": _errors([(candidate.reply_s or 0, candidate.reply_ci95)]),
        "name": f"{name}, {format_size(candidate.memory_bytes)}",
        "mode": "markers+text",
        "text": ["<b>best</b>" if chosen else ""],
        "textposition": "top center",
        "cliponaxis": False,
        "hovertext": f"{name}<br>{figures}",
        "hoverinfo": "text",
        "marker": {
            "symbol": palette.shape(candidate.target) + ("" if candidate.unbeaten else "-open"),
            "size": 10 + 20 * ((candidate.memory_bytes or 0) / most_memory) ** 0.5,
            "color": colour,
            "opacity": 0.4 if candidate.excluded_by else 1,
            "line": {"width": 2, "color": colour},
        },
    }


def _errors(points: list[tuple[float, Interval | None]]) -> Spec:
    above = [interval and interval[1] - y for y, interval in points]
    below = [interval and y - max(interval[0], 0) for y, interval in points]
    return {"array": above, "arrayminus": below, "symmetric": False, "color": "#8a94a0", "thickness": 1.5}
