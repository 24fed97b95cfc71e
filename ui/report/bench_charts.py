"""What a report plots, as plain data: the page draws it with Plotly, and the HTML report as SVG."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tokenpace.engine.core.statistics import Interval, Summary
from tokenpace.engine.studies.bench.results import BenchReport, BenchResult

MAX_CHARTS = 5
_EXACT = re.compile(r"\d+x(\d+)")


@dataclass(frozen=True)
class ChartPoint:
    x: float | str
    y: float
    interval: Interval | None
    note: str = ""


@dataclass(frozen=True)
class ChartLine:
    target: str
    name: str
    points: list[ChartPoint]


@dataclass(frozen=True)
class Chart:
    title: str
    x_title: str
    y_title: str
    lines: list[ChartLine]

    @property
    def categories(self) -> list[str]:
        """Empty if x is a number."""
        return list(dict.fromkeys(p.x for line in self.lines for p in line.points if isinstance(p.x, str)))


def charts(report: BenchReport) -> list[Chart]:
    """Points are means, since that is what the intervals belong to."""
    done = [result for result in report.results if result.repeats]
    lone = [result for result in done if result.concurrency == 1]
    speed, first = "Decode (tokens/s)", "First token (s)"
    by_workload = [
        Chart(title, "", unit, _lines(lone, lambda r: r.label, lambda r: r.workload, figure))
        for title, unit, figure in (("Decode speed", speed, "decode_tps"), ("First-token time", first, "ttft_s"))
    ]
    exact = [result for result in lone if _EXACT.fullmatch(result.workload)]
    by_length = _lines(exact, lambda r: f"{r.label}, {r.workload.partition('x')[2]} out", _length, "ttft_s")
    by_threads = _lines(lone, lambda r: f"{r.target}, {r.workload}", lambda r: r.threads, "decode_tps")
    by_load = _lines(done, lambda r: f"{r.label}, {r.workload}", lambda r: r.latency_s.mean, "throughput_tps")
    sweeps = [
        Chart("First token against prompt length", "Prompt (tokens)", first, by_length),
        Chart("Decode speed against threads", "Threads", speed, by_threads),
        Chart("Throughput against latency, × requests", "Latency of a request (s)", "Throughput (tokens/s)", by_load),
    ]
    swept = [chart for chart in sweeps if any(len(line.points) > 1 for line in chart.lines)]
    return [*swept, *(chart for chart in by_workload if chart.lines)]


def _length(result: BenchResult) -> float | None:
    return result.prompt_tokens


def _lines(
    results: Iterable[BenchResult],
    name: Callable[[BenchResult], str],
    x: Callable[[BenchResult], float | str | None],
    figure: str,
) -> list[ChartLine]:
    lines: dict[str, ChartLine] = {}
    for result in results:
        summary: Summary = getattr(result, figure)
        if summary.mean is not None and (place := x(result)) is not None:
            note = f"×{result.concurrency}" if figure == "throughput_tps" else ""
            line = lines.setdefault(name(result), ChartLine(result.target, name(result), []))
            line.points.append(ChartPoint(place, summary.mean, summary.ci95, note))
    return list(lines.values())
