"""A report as one HTML file that needs no script and no network."""

import math
from html import escape

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.studies.bench.results import BenchReport
from tokenpace.ui.report.bench_charts import Chart, ChartPoint, charts
from tokenpace.ui.report.bench_tables import Section, sections, setup

_SHAPES = "●■◆▲★▼✚"
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 520, 20, 250
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Tokenpace benchmark</title>
<style>
:root { color-scheme: light dark; font: 14px/1.5 system-ui, sans-serif; }
body { max-width: 1200px; margin: 0 auto; padding: 16px; overflow-wrap: anywhere; }
.table { overflow-x: auto; } table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 4px 16px 4px 0; border-bottom: 1px solid #8884; text-align: left; white-space: nowrap; }
td:is(:first-child, :last-child) { min-width: 150px; white-space: normal; }
figure { display: inline-block; width: min(100%, 560px); margin: 0 16px 16px 0; vertical-align: top; }
svg { font-size: 12px; fill: currentcolor; text-anchor: middle; } pre { white-space: pre-wrap; }
</style>
<h1>Tokenpace benchmark</h1>
"""


def to_html(report: BenchReport, palette: Palette | None = None) -> str:
    """With the page's palette, each target has the name and the colour that it has there."""
    palette = palette or Palette(result.target for result in report.results)
    overview, *others = map(_section, sections(report, palette))
    replies = [
        f"<details><summary>{escape(result.named(palette))} on {escape(result.case)}</summary>"
        f"<pre>{escape(result.runs[0].text)}</pre></details>"
        for result in report.results
        if result.runs
    ]
    parts = [
        *(f"<p>{escape(line)}</p>" for line in setup(report)),
        overview,
        *(_figure(chart, palette) for chart in charts(report)),
        *others,
        *(["<h2>The first reply of each</h2>", *replies] if replies else []),
    ]
    return _HEAD + "\n".join(parts) + "\n</html>\n"


def _section(section: Section) -> str:
    head = "".join(f"<th>{escape(column)}</th>" for column in section.columns)
    body = "".join(f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>" for row in section.rows)
    table = f'<div class="table"><table><tr>{head}</tr>{body}</table></div>' if body else ""
    return f"<h2>{section.title}</h2>{table}" + "".join(f"<p>{escape(line)}</p>" for line in section.lines)


def ticks(largest: float) -> list[float]:
    """Round numbers from 0 to just above the largest."""
    largest = largest or 1.0
    unit = 10 ** math.floor(math.log10(largest / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if largest / (unit * factor) <= 5)
    return [step * n for n in range(math.ceil(largest / step) + 1)]


def _figure(chart: Chart, palette: Palette) -> str:
    points, names = [point for line in chart.lines for point in line.points], chart.categories
    y_ticks = ticks(max(min((point.interval or (0, point.y))[1], 2 * point.y) for point in points))
    x_ticks = ticks(max((point.x for point in points if not isinstance(point.x, str)), default=1))

    def across(x: float | str, offset: float = 0.5) -> float:
        share = (names.index(x) + offset) / len(names) if isinstance(x, str) else x / x_ticks[-1]
        return round(_LEFT + share * (_RIGHT - _LEFT), 1)

    def up(y: float) -> float:
        return round(_BOTTOM - min(max(y / y_ticks[-1], 0), 1) * (_BOTTOM - _TOP), 1)

    def mark(point: ChartPoint, x: float, shape: str) -> str:
        low, high = point.interval or (point.y, point.y)
        return (
            f'<path d="M{x} {up(low)}V{up(high)}" stroke="currentcolor"/>'
            f'<text x="{x}" y="{up(point.y) + 5}" font-size="15">{shape}<title>{point.y:.4g}</title></text>'
            f'<text x="{x - 14}" y="{up(point.y) - 6}">{point.note}</text>'
        )

    parts = [
        f'<path d="M{_LEFT} {up(y)}H{_RIGHT}" stroke="#8884"/><text x="42" y="{up(y) + 4}">{y:g}</text>'
        for y in y_ticks
    ]
    labels: list[tuple[float | str, str]] = [(name, name) for name in names]
    labels = labels or [(x, f"{x:g}") for x in x_ticks]
    parts += [f'<text x="{across(x)}" y="268">{escape(label)}</text>' for x, label in labels]
    parts.append(f'<text x="290" y="290">{chart.x_title}</text>')
    parts.append(f'<text transform="translate(14 135) rotate(-90)">{chart.y_title}</text>')
    legend = []
    for number, line in enumerate(chart.lines):
        colour, shape = palette.colour(line.target), _SHAPES[number % len(_SHAPES)]
        places = [(across(p.x, 0.2 + 0.6 * (number + 0.5) / len(chart.lines)), p) for p in line.points]
        path = "" if names else " ".join(f"{x},{up(point.y)}" for x, point in places)
        marks = "".join(mark(point, x, shape) for x, point in places)
        parts.append(f'<g color="{colour}"><polyline points="{path}" fill="none" stroke="{colour}"/>{marks}</g>')
        name = line.name.replace(line.target, palette.name(line.target), 1)
        legend.append(f'<span style="color:{colour}">{shape}</span> {escape(name)}')
    drawing = f'<svg viewBox="0 0 560 300" role="img" aria-label="{chart.title}">{"".join(parts)}</svg>'
    caption = f"<figcaption>Means, with 95% intervals.<br>{'<br>'.join(legend)}</figcaption>"
    return f"<figure><h3>{chart.title}</h3>{drawing}{caption}</figure>"
