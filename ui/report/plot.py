"""Lays a chart out for templates/chart.html.jinja, which draws it as SVG that needs no script.

Positions are percentages of the plot, so it fits any width while its text keeps its size.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tokenpace.ui.report.model import Axis, Chart, Point

HEIGHT_PX = 220
MARKED_POINTS = 16
"""A series with more points than this is drawn as a line alone."""
_WIDTHS_PX = (250, 330, 410, 490)  # from a phone to the widest that the stylesheet allows
_CHARACTER_PX, _LINE_PX, _MARKER_PX = 7.5, 13, 12
_DIRECTIONS = ((1, -1), (-1, -1), (1, 0), (-1, 0), (1, 1), (-1, 1), (0, -1), (0, 1))


class Scale:
    """Maps values to percentages of an axis that runs from zero to a round number."""

    def __init__(self, axis: Axis, values: Sequence[float]) -> None:
        largest = 1.0 if axis.share else max(filter(math.isfinite, values), default=0) or 1.0
        unit = 10 ** math.floor(math.log10(largest / 4))
        step = 0.25 if axis.share else next(unit * n for n in (1, 2, 5, 10) if largest / (unit * n) <= 4)
        self._end = step * (steps := math.ceil(largest / step))
        self.ticks = [(100 * n / steps, format(n * step, ".0%" if axis.share else ",g")) for n in range(steps + 1)]

    def __call__(self, value: float) -> float:
        return round(min(max(100 * value / self._end, 0), 100), 2)


@dataclass(frozen=True)
class Label:
    """A text `dx` and `dy` pixels from its point. If it is `far`, a leader line joins it to the point."""

    x: float
    y: float
    text: str
    dx: float
    dy: float
    far: bool = False

    def covers(self, other: "Label") -> bool:
        """Says whether two labels overlap at any width. A label with no text stands for a marker."""
        reach = sum(len(each.text) * _CHARACTER_PX or _MARKER_PX for each in (self, other)) / 2
        if abs((other.y - self.y) * HEIGHT_PX / 100 + self.dy - other.dy) >= _LINE_PX:
            return False
        return any(abs((self.x - other.x) * width / 100 + self.dx - other.dx) < reach for width in _WIDTHS_PX)

    def is_inside(self) -> bool:
        half, left = len(self.text) * _CHARACTER_PX / 2, self.x * _WIDTHS_PX[0] / 100 + self.dx
        return half <= left <= _WIDTHS_PX[0] + 16 - half and self.y * HEIGHT_PX / 100 - self.dy >= _LINE_PX / 2


class Plot:
    """A chart's scales, and a place for each label at which it covers no marker and no other label."""

    def __init__(self, chart: Chart) -> None:
        points = [point for series in chart.series for point in series.points]
        self.x = Scale(chart.x, [*(point.x for point in points), *(guide.x or 0 for guide in chart.guides)])
        self.y = Scale(chart.y, [*map(_top, points), *(guide.y or 0 for guide in chart.guides)])
        self.labels: list[Label] = []
        marked = (point for series in chart.series if len(series.points) <= MARKED_POINTS for point in series.points)
        markers = [Label(self.x(point.x), self.y(point.y), "", 0, 0) for point in marked]
        for number, series in enumerate(chart.series, 1):
            for point in series.points:
                is_numbered = len(chart.series) > 1 and point is series.points[-1]
                if text := point.label or (str(number) if is_numbered else ""):
                    self._place(self.x(point.x), self.y(point.y), text, markers)

    def _place(self, x: float, y: float, text: str, markers: list[Label]) -> None:
        """Puts a label at the nearest free place to its point. If there is none, only the marker's tooltip names it."""
        for ring, (across, down) in itertools.product(range(4), _DIRECTIONS):
            dx, dy = across * (8 + 14 * ring + len(text) * _CHARACTER_PX / 2), down * (_LINE_PX + 14 * ring)
            label = Label(x, y, text, dx, dy, far=ring > 0)
            if label.is_inside() and not any(map(label.covers, [*self.labels, *markers])):
                return self.labels.append(label)


def _top(point: Point) -> float:
    """Returns how high the axis must reach for a point. A very wide interval is cut, or it would flatten the rest."""
    return min(point.interval[1], 2 * point.y) if point.interval else point.y
