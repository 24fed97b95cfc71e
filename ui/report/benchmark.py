"""The report of a benchmark."""

import re
from collections.abc import Callable, Iterable, Sequence

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.statistics import MIN_REPEATS, Summary
from tokenpace.engine.core.units import UNKNOWN, format_rate, format_seconds, format_size
from tokenpace.engine.measures.latency import FIGURES
from tokenpace.engine.studies.bench.records import BenchReport, BenchResult
from tokenpace.ui.report.common import MEMORY_NOTE, attributed, machine_listing, with_severity
from tokenpace.ui.report.model import Axis, Bar, BarChart, Chart, Named, Point, Report, Series, Table, Verbatim
from tokenpace.ui.wording.common import with_one_unit

_EXACT_LENGTHS = re.compile(r"\d+x\d+")
_INTERVALS = "Means, each with a line for its 95% interval."
Rows = Sequence[tuple[Named, BenchResult]]


def benchmark_report(benchmark: BenchReport, palette: Palette) -> Report:
    rows = [(Named(result.named(palette), result.target), result) for result in benchmark.results]
    timed = [(name, result) for name, result in rows if result.repeats]
    listings = [
        Verbatim(f"The first reply of {name} on {own.case}", own.runs[0].text) for name, own in rows if own.runs
    ]
    if run := next((result.cold_run for _, result in rows if result.cold_run), None):
        listings.append(machine_listing(run.machine, run.versions, run.created_at, (name.target for name, _ in rows)))
    own = ((f"{name} on {each.case}", [with_severity(each.error, "serious"), *each.warnings]) for name, each in rows)
    fastest = max((result for _, result in timed), key=lambda result: result.decode_tps.median or 0, default=None)
    return Report(
        "Benchmark",
        benchmark.conclusion,
        notices=[*benchmark.warnings, *attributed(own)],
        tables=[
            _overview(rows),
            Table("Against the baseline", ["Finding"], [[str(each)] for each in benchmark.changes]),
            Table("Every comparison", ["Finding"], [[str(c)] for c in benchmark.comparisons(palette)], detail=True),
            _limits(benchmark, timed),
            _cold_starts(rows),
            _statistics(timed),
        ],
        charts=[*_sweeps(timed, palette), *_bars(timed)],
        listings=listings,
        target=fastest.target if fastest else None,
    )


def _overview(rows: Rows) -> Table:
    under_load = any(result.concurrency > 1 for _, result in rows)
    figures = ("ttft_s", "decode_tps", *(("throughput_tps", "latency_s") if under_load else ()))
    cells = [
        [
            name,
            result.case,
            f"{result.prompt_tokens or 0:,.0f} → {result.completion_tokens or 0:,.0f}" if result.runs else UNKNOWN,
            *(_format(figure)(getattr(result, figure).median) for figure in figures),
            format_size(result.peak_memory_bytes),
            str(result.repeats),
            ", ".join([*result.flags, *(["failed"] if result.error else [])]),
        ]
        for name, result in rows
    ]
    columns = ("Target", "Workload", "Tokens", *map(FIGURES.__getitem__, figures), "Memory", "Repeats", "Flags")
    note = f"Medians once the model is warm. Decode is the speed at which the reply is written. {MEMORY_NOTE}"
    return Table("Results", columns, cells, [note])


def _limits(benchmark: BenchReport, rows: Rows) -> Table:
    cells = [[name, result.case, f"{result.bandwidth_share:.0%}"] for name, result in rows if result.bandwidth_share]
    note = (
        f"This machine reads {(benchmark.bandwidth_bytes_per_s or 0) / 1e9:.1f} GB/s from memory, which limits "
        "decoding: each token reads the weights and the KV cache once."
    )
    return Table("How near to the machine's limit", ("Target", "Workload", "Of the limit"), cells, [note], detail=True)


def _cold_starts(rows: Rows) -> Table:
    # A visitor's benchmark unloads nothing, so its first run may have been warm.
    cold = {name: run for name, result in rows if (run := result.cold_run) and (run.cold or run.owner is None)}
    cells = [
        [
            name,
            run.workload or "",
            *map(format_seconds, (run.load_s, run.ttft_s)),
            format_rate(run.decode_tps),
            run.runtime.summary(),
        ]
        for name, run in cold.items()
    ]
    columns = ("Target", "Workload", "Load", "First token", "Decode", "Runtime")
    return Table("Loading and the first run", columns, cells, ["These are in no other figure."], detail=True)


def _statistics(rows: Rows) -> Table:
    def summed_up(summary: Summary, show: Callable[[float | None], str]) -> list[str]:
        interval = summary.ci95 and with_one_unit(show, max(summary.ci95[0], 0.0), "to", summary.ci95[1])
        return [
            *map(show, (summary.median, summary.p90, summary.p95, summary.mean)),
            "too few repeats" if 0 < summary.count < MIN_REPEATS else interval or UNKNOWN,
            UNKNOWN if summary.variation is None else f"{summary.variation:.1%}",
        ]

    cells = [
        [name, result.case, title, *summed_up(getattr(result, figure), _format(figure))]
        for name, result in rows
        for figure, title in FIGURES.items()
        if result.concurrency > 1 or figure not in ("latency_s", "throughput_tps")
    ]
    columns = ("Target", "Workload", "Figure", "Median", "p90", "p95", "Mean", "95% interval of the mean", "Variation")
    return Table("Statistics", columns, cells, detail=True)


def _bars(rows: Rows) -> list[BarChart]:
    """Returns bars of the means, and not of the medians, since the intervals are those of the means."""
    workloads = [result.workload for _, result in rows]
    lone = sorted((row for row in rows if row[1].concurrency == 1), key=lambda row: workloads.index(row[1].workload))
    several = len({result.workload for _, result in lone}) > 1
    charts = []
    for title, figure, better in (("Decode speed", "decode_tps", "Longer"), ("First token", "ttft_s", "Shorter")):
        bars = [
            Bar(Named(f"{result.workload}: " * several + name.text, name.target), mean, _format(figure)(mean), own.ci95)
            for name, result in lone
            if (mean := (own := getattr(result, figure)).mean) is not None
        ]
        charts.append(BarChart(title, bars, f"{better} is better. {_INTERVALS}"))
    return charts


def _sweeps(rows: Rows, palette: Palette) -> list[Chart]:
    lone = [(name, result) for name, result in rows if result.concurrency == 1]
    by_length = (
        (f"{name}, {result.workload.partition('x')[2]} tokens out", result, result.prompt_tokens)
        for name, result in lone
        if _EXACT_LENGTHS.fullmatch(result.workload)
    )
    by_threads = ((f"{palette.name(own.target)}, {own.workload}", own, own.threads) for _, own in lone)
    by_load = ((f"{name}, {result.workload}", result, result.latency_s.mean) for name, result in rows)
    sweeps = [
        ("First token against prompt length", "Tokens in the prompt", "Seconds", _series(by_length, "ttft_s")),
        ("Decode speed against threads", "Threads", "Tokens a second", _series(by_threads, "decode_tps")),
        ("Requests at once", "Seconds for a reply", "Tokens a second in all", _series(by_load, "throughput_tps")),
    ]
    return [
        Chart(title, Axis(x), Axis(y), series, note=_INTERVALS)
        for title, x, y, series in sweeps
        if any(len(each.points) > 1 for each in series)
    ]


def _series(entries: Iterable[tuple[str, BenchResult, float | None]], figure: str) -> list[Series]:
    """Groups results into a series for each name. Each entry is (series name, result, x value)."""
    points: dict[tuple[str, str], list[Point]] = {}
    for name, result, x in entries:
        summary: Summary = getattr(result, figure)
        if summary.mean is not None and x is not None:
            label = f"×{result.concurrency}" if figure == "throughput_tps" else ""
            points.setdefault((name, result.target), []).append(Point(x, summary.mean, summary.ci95, label))
    return [Series(name, target, own) for (name, target), own in points.items()]


def _format(figure: str) -> Callable[[float | None], str]:
    return format_seconds if figure.endswith("_s") else format_rate
