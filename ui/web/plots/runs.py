"""Pure functions from runs to Plotly figures."""

import html
from collections.abc import Callable, Mapping, Sequence

import plotly.graph_objects as go

from tokenpace.engine.core.run import Run
from tokenpace.engine.history.history import RunFigures
from tokenpace.ui.web.plots.palette import Palette
from tokenpace.ui.wording import common as wording

_GRID = "rgba(128, 138, 150, 0.25)"
_MAX_SESSION_LINES = 60
_DASHES = ("solid", "dash", "dot", "dashdot")
# A run's condition → what is added to its target's shape. Only warm runs are joined by a line.
_MARKERS = {"warm": "", "cold": "-open"}
_OTHER_MARKER = "-dot"


def first_token_figure(runs: Sequence[RunFigures], palette: Palette) -> go.Figure:
    figure = _runs_figure(runs, palette, lambda run: None if run.ttft_s is None else run.ttft_s * 1000, "ms")
    return figure.update_yaxes(title="First token (ms)")


def throughput_figure(runs: Sequence[RunFigures], palette: Palette) -> go.Figure:
    figure = _runs_figure(runs, palette, lambda run: run.decode_tps, "tokens/s")
    return figure.update_yaxes(title="Decode (tokens/s)")


def condition(run: RunFigures) -> str:
    return "cold" if run.cold else "contended" if run.contended else run.condition


def _runs_figure(
    runs: Sequence[RunFigures], palette: Palette, measure: Callable[[RunFigures], float | None], unit: str
) -> go.Figure:
    """Runs are spaced evenly: on a time axis, each visit would shrink to a single dot."""
    ordered = sorted(runs, key=lambda run: run.created_at)
    groups: dict[tuple[str, str], list[tuple[int, RunFigures]]] = {}
    for number, run in enumerate(ordered, 1):
        if measure(run) is not None:
            groups.setdefault((run.target, condition(run)), []).append((number, run))
    labels = wording.short_names({target for target, _ in groups})
    figure, in_legend = go.Figure(), set()
    for (target, state), points in sorted(groups.items(), key=lambda item: (item[0][0], item[0][1] != "warm")):
        colour, faint = palette.colour(target), state not in _MARKERS
        # Plotly reads a few HTML tags in any text.
        name = html.escape(labels[target], quote=False) + ("" if state == "warm" else f" ({state})")
        figure.add_scatter(
            x=[number for number, _ in points],
            y=[measure(run) for _, run in points],
            text=[f"{name}<br>{_describe(run)}" for _, run in points],
            name=name,
            legendgroup=target,
            showlegend=target not in in_legend,
            mode="lines+markers" if state == "warm" else "markers",
            marker={
                "symbol": palette.shape(target) + _MARKERS.get(state, _OTHER_MARKER),
                "color": colour,
                "size": 11,
                "opacity": 0.6 if faint else 1,
                "line": {"width": 2 if state == "cold" else 1, "color": "#222" if faint else colour},
            },
            line={"color": colour, "width": 1.5},
            hovertemplate=f"%{{y:.1f}} {unit}<br>%{{text}}<extra></extra>",
        )
        in_legend.add(target)
    restarts = [n + 0.5 for n in range(1, len(ordered)) if ordered[n].session != ordered[n - 1].session]
    line = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": {"color": "#8a94a0", "dash": "dot", "width": 1}}
    return styled(figure, height=400).update_layout(
        shapes=[{**line, "x0": x, "x1": x} for x in restarts] if len(restarts) <= _MAX_SESSION_LINES else [],
        xaxis={"title": {"text": "Run, oldest first", "standoff": 6}, "dtick": 1 if len(ordered) < 12 else None},
    )


def race_figure(runs: Mapping[str, Run], palette: Palette) -> go.Figure:
    """Each reply on its own clock, from the start of its work. `runs` is by column letter."""
    labels, figure = wording.short_names({run.target for run in runs.values()}), go.Figure()
    for (letter, run), dash in zip(runs.items(), _DASHES, strict=False):
        figure.add_scatter(
            x=[0, *run.token_times_s],
            y=list(range(run.completion_tokens + 1)),
            name=f"{letter}: {html.escape(labels[run.target], quote=False)}",
            mode="lines",
            line={"color": palette.colour(run.target), "dash": dash, "shape": "hv"},
            hovertemplate=f"{letter}: token %{{y}} at %{{x:.2f}} s<extra></extra>",
        )
    return styled(figure, height=340).update_layout(
        xaxis_title={"text": "Time (s)", "standoff": 6}, yaxis_title="Tokens"
    )


def styled(figure: go.Figure, height: int) -> go.Figure:
    return figure.update_layout(
        template="none",
        font={"family": "system-ui, sans-serif"},
        height=height,
        margin={"l": 60, "r": 10, "t": 30, "b": 50},
        paper_bgcolor="rgba(0,0,0,0)",
        plot_bgcolor="rgba(0,0,0,0)",
        showlegend=True,
        legend={"orientation": "h", "y": -0.25, "yanchor": "top", "x": 0, "traceorder": "normal"},
        xaxis={"showgrid": False, "zeroline": False},
        yaxis={"gridcolor": _GRID, "zerolinecolor": _GRID, "rangemode": "tozero"},
    )


def _describe(run: RunFigures) -> str:
    when = f"{run.created_at.astimezone():%Y-%m-%d %H:%M}"
    return (
        f"{when}, {run.prompt_tokens:,} tokens in, {run.completion_tokens:,} out, {wording.ENDINGS[run.finish_reason]}"
    )
