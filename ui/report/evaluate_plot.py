"""Accuracy against latency, with memory, as SVG that needs no script."""

import math
from html import escape

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.units import format_seconds, format_size
from tokenpace.engine.studies.evaluate.results import EvalReport
from tokenpace.ui.report.bench_document import ticks

_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 500, 24, 264
_LARGEST_RADIUS, _LEAST_RADIUS = 19, 9
_GUIDE = 'stroke="currentcolor" stroke-dasharray="4 4" opacity=".6"'


def plot(report: EvalReport, palette: Palette | None = None) -> str:
    """A <figure> with its legend; empty if nothing was both checked and timed."""
    palette = palette or Palette(row.target for row in report.rows)
    named = zip(report.rows, report.row_names(palette), strict=True)
    points = [(row, name, row.p95_s, row.ci95) for row, name in named if row.ci95 and row.p95_s is not None]
    if not points:
        return ""
    slowest, limit = max(seconds for _, _, seconds, _ in points), report.requirements.get("max_p95_s")
    limit = limit if limit and limit < 1.5 * slowest else None  # a far one would squeeze the points together
    times = ticks(1.2 * max(slowest, limit or 0))
    most_memory = max(row.process_memory_bytes or 1 for row, *_ in points)

    def across(seconds: float) -> float:
        return round(_LEFT + seconds / times[-1] * (_RIGHT - _LEFT), 1)

    def up(share: float) -> float:
        return round(_BOTTOM - share * (_BOTTOM - _TOP), 1)

    def level(share: float, label: str, is_above: bool) -> str:
        text = f'<text x="{_RIGHT}" y="{up(share) + (-4 if is_above else 13)}" text-anchor="end">{label}</text>'
        return f'<path d="M{_LEFT} {up(share)}H{_RIGHT}" {_GUIDE}/>{text}'

    parts = [f'<text x="{across(seconds)}" y="{_BOTTOM + 18}">{seconds:g}</text>' for seconds in times]
    for share in (0, 0.25, 0.5, 0.75, 1):
        parts.append(f'<path d="M{_LEFT} {up(share)}H{_RIGHT}" stroke="#8884"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{up(share) + 4}" text-anchor="end">{share:.0%}</text>')
    parts.append(f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_BOTTOM + 38}">Seconds for a reply, p95</text>')
    parts.append(f'<text transform="translate(12 {(_TOP + _BOTTOM) / 2}) rotate(-90)">Accuracy</text>')
    if report.commonest and report.commonest.passed > 1:
        parts.append(level(report.commonest.passed / report.commonest.total, "commonest answer", False))
    if least := report.requirements.get("min_accuracy"):
        parts.append(level(least, "your minimum", True))
    if limit:
        parts.append(f'<path d="M{across(limit)} {_TOP}V{_BOTTOM}" {_GUIDE}/>')
        parts.append(f'<text x="{across(limit)}" y="{_TOP - 6}" opacity=".75">your limit</text>')
    legend = []
    for number, (row, name, seconds, (low, high)) in enumerate(points, 1):
        x, y, colour = across(seconds), up(row.accuracy or 0), palette.colour(row.target)
        radius = max(_LARGEST_RADIUS * math.sqrt((row.process_memory_bytes or 0) / most_memory), _LEAST_RADIUS)
        memory = format_size(row.process_memory_bytes) if row.process_memory_bytes else "memory unknown"
        figures = f"{row.accuracy:.0%}, {format_seconds(seconds)}, {memory}"
        said = escape(f"{name}: {figures}")
        parts.append(
            f'<g><title>{said}</title><path d="M{x} {up(low)}V{up(high)}" stroke="{colour}" stroke-width="2"/>'
            f'<circle cx="{x}" cy="{y}" r="{radius:.1f}" fill="{colour}" fill-opacity=".8" stroke="{colour}"/>'
            f'<text x="{x}" y="{y + 4}" fill="#fff" font-weight="700">{number}</text></g>'
        )
        unbroken = figures.replace(" ", "&nbsp;")
        legend.append(f'<span style="color:{colour}">●</span> <b>{number}</b> {escape(name)}: {unbroken}')
    return (
        '<figure class="tp-accuracy-plot"><svg viewBox="0 0 520 310" role="img" aria-label="Accuracy against latency" '
        f'font-size="12" fill="currentcolor" text-anchor="middle">{"".join(parts)}</svg><figcaption>'
        f"{'<br>'.join(legend)}<p>Up and to the left is better. A circle's area is its memory, and its line the 95% "
        "interval.</p></figcaption></figure>"
    )
