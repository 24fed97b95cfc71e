"""A report as tables and sentences of plain text, which the terminal, the page and the exports all show."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.statistics import MIN_REPEATS, Summary
from tokenpace.engine.core.units import UNKNOWN, format_rate, format_seconds, format_size
from tokenpace.engine.measures.latency import FIGURES
from tokenpace.engine.measures.memory import MEMORY_MEANING
from tokenpace.engine.studies.bench.results import BenchReport, BenchResult

COMPARISONS, WARNINGS = "Which is faster", "Warnings"


@dataclass(frozen=True)
class Section:
    title: str
    columns: tuple[str, ...] = ()
    rows: list[list[str]] = field(default_factory=list)
    """The first cell of each names a result."""
    lines: list[str] = field(default_factory=list)


def sections(report: BenchReport, palette: Palette | None = None) -> list[Section]:
    """With a palette, targets go by their short names."""
    short = {r.label: r.named(palette) for r in report.results} if palette else _short_labels(report)
    every = [
        overview(report, palette),
        Section(COMPARISONS, lines=list(map(str, report.comparisons(palette)))),
        Section(WARNINGS, lines=_warnings(report, short)),
        _cold_starts(report, palette),
        Section(
            "Every figure",
            ("Target", "Workload", "Figure", "Median", "p90", "p95", "Mean", "95% interval of the mean", "Variation"),
            [row for result in report.results for row in _details(result, palette)],
        ),
    ]
    return [section for section in every if section.rows or section.lines]


def headline(report: BenchReport, palette: Palette) -> list[str]:
    return [report.conclusion.headline, *report.conclusion.evidence]


def setup(report: BenchReport) -> list[str]:
    """Where and with what it ran."""
    run = next((result.cold_run for result in report.results if result.cold_run), None)
    if run is None:
        return []
    machine = run.machine
    return [
        f"{run.created_at:%Y-%m-%d %H:%M} UTC, on {machine.get('cpu')} with {machine.get('cores')} cores and "
        f"{format_size(machine.get('memory_bytes'))}, {machine.get('os')}.",
        ", ".join(f"{name} {version}" for name, version in run.versions.items()) + ".",
    ]


def overview(report: BenchReport, palette: Palette | None = None) -> Section:
    loaded = any(result.concurrency > 1 for result in report.results)
    shown = ("ttft_s", "decode_tps", *(("throughput_tps", "latency_s") if loaded else ()))
    rows = [
        [
            result.named(palette),
            result.case,
            f"{result.prompt_tokens or 0:,.0f} → {result.completion_tokens or 0:,.0f}" if result.runs else UNKNOWN,
            *(_format(name)(getattr(result, name).median) for name in shown),
            UNKNOWN if result.bandwidth_share is None else f"{result.bandwidth_share:.0%}",
            format_size(result.peak_memory_bytes),
            str(result.repeats),
            ", ".join([*result.flags, *(["failed"] if result.error else [])]),
        ]
        for result in report.results
    ]
    note = "Medians over the warm requests."
    if any(result.peak_memory_bytes for result in report.results):
        note += f" Memory is {MEMORY_MEANING}."
    if report.bandwidth_bytes_per_s:
        note += (
            f" This machine reads {report.bandwidth_bytes_per_s / 1e9:.1f} GB/s from memory, which limits decoding:"
            " each token reads the weights and the KV cache once."
        )
    columns = ("Target", "Workload", "Tokens", *map(FIGURES.__getitem__, shown), "Of the limit", "Memory")
    return Section("Results" if report.complete else "Results so far", (*columns, "Repeats", "Flags"), rows, [note])


def _cold_starts(report: BenchReport, palette: Palette | None) -> Section:
    # A visitor's benchmark unloads nothing, so its first run may have been warm.
    cold = {r.named(palette): run for r in report.results if (run := r.cold_run) and (run.cold or run.owner is None)}
    rows = [
        [
            label,
            run.workload or "",
            format_seconds(run.load_s),
            format_seconds(run.ttft_s),
            format_rate(run.decode_tps),
            run.runtime.summary(),
        ]
        for label, run in cold.items()
    ]
    columns = ("Target", "Workload", "Load", "First token", "Decode", "Runtime")
    return Section("Loading and the first run", columns, rows, ["These are in no other figure."] if rows else [])


def _details(result: BenchResult, palette: Palette | None) -> list[list[str]]:
    def cells(summary: Summary, show: Callable[[float | None], str]) -> list[str]:
        interval = " to ".join(show(max(end, 0.0)) for end in summary.ci95 or ()).replace(" tokens/s to", " to")
        variation = UNKNOWN if summary.variation is None else f"{summary.variation:.1%}"
        if 0 < summary.count < MIN_REPEATS:
            interval = "too few repeats"
        values = (summary.median, summary.p90, summary.p95, summary.mean)
        return [*map(show, values), interval or UNKNOWN, variation]

    return [
        [result.named(palette), result.case, title, *cells(getattr(result, name), _format(name))]
        for name, title in list(FIGURES.items())[: 4 if result.concurrency == 1 else None]
        if result.repeats
    ]


def _short_labels(report: BenchReport) -> dict[str, str]:
    """For sentences: without the model, if there is only one."""
    models = {result.target.rpartition("@")[0] for result in report.results}
    return {r.label: r.label.rpartition("@")[2] if len(models) == 1 else r.label for r in report.results}


def _warnings(report: BenchReport, short: dict[str, str]) -> list[str]:
    whose: dict[str, list[str]] = {}
    for result in report.results:
        for message in filter(None, [result.error, *result.warnings]):
            whose.setdefault(message, []).append(f"{short[result.label]} on {result.case}")
    return [
        message if len(names) == len(report.results) else f"{'; '.join(names)}: {message}"
        for message, names in whose.items()
    ]


def _format(figure: str) -> Callable[[float | None], str]:
    return format_seconds if figure.endswith("_s") else format_rate
