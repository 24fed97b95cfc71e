"""A report as tables and sentences of plain text, which the terminal, the page and the exports all show."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.statistics import MIN_REPEATS, Summary
from tokenpace.engine.core.units import UNKNOWN, format_rate, format_seconds, format_size
from tokenpace.engine.studies.bench.findings import FIGURES, BenchFindings, BenchResult, SpeedVerdict
from tokenpace.engine.studies.footprint import MEMORY_MEANING

COMPARISONS, WARNINGS = "Which is faster", "Warnings"
_CLAIMS = {
    "decode_tps": "decodes",
    "throughput_tps": "serves",
    "ttft_s": "reaches the first token",
    "latency_s": "answers",
}


@dataclass(frozen=True)
class Section:
    title: str
    columns: tuple[str, ...] = ()
    rows: list[list[str]] = field(default_factory=list)
    """The first cell of each names a result."""
    lines: list[str] = field(default_factory=list)


def sections(report: BenchFindings, palette: Palette | None = None) -> list[Section]:
    """With a palette, targets go by their short names."""
    short = {r.label: r.named(palette) for r in report.results} if palette else _short_labels(report)
    every = [
        overview(report, palette),
        Section(COMPARISONS, lines=[_sentence(verdict, short) for verdict in report.verdicts()]),
        Section(WARNINGS, lines=_warnings(report, short)),
        _cold_starts(report, palette),
        Section(
            "Every figure",
            ("Target", "Workload", "Figure", "Median", "p90", "p95", "Mean", "95% interval of the mean", "Variation"),
            [row for result in report.results for row in _details(result, palette)],
        ),
    ]
    return [section for section in every if section.rows or section.lines]


def headline(report: BenchFindings, palette: Palette) -> list[str]:
    """The main finding first: a clear difference if there is one. Then the rest on the same workload."""
    verdicts, short = report.verdicts(), {result.label: result.named(palette) for result in report.results}
    if verdicts:
        lead = next((verdict for verdict in verdicts if verdict.faster), verdicts[0])
        others = [verdict for verdict in verdicts if verdict is not lead and verdict.case == lead.case]
        return [f"On {_sentence(verdict, short)}" for verdict in (lead, *others[:3])]
    if timed := next((result for result in report.results if result.repeats), None):
        speed, first = format_rate(timed.decode_tps.median), format_seconds(timed.ttft_s.median)
        return [f"On {timed.case}: {short[timed.label]} decodes {speed}, with the first token after {first}."]
    return ["Nothing has been timed yet."]


def setup(report: BenchFindings) -> list[str]:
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


def overview(report: BenchFindings, palette: Palette | None = None) -> Section:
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


def _cold_starts(report: BenchFindings, palette: Palette | None) -> Section:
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


def _short_labels(report: BenchFindings) -> dict[str, str]:
    """For sentences: without the model, if there is only one."""
    models = {result.target.rpartition("@")[0] for result in report.results}
    return {r.label: r.label.rpartition("@")[2] if len(models) == 1 else r.label for r in report.results}


def _warnings(report: BenchFindings, short: dict[str, str]) -> list[str]:
    whose: dict[str, list[str]] = {}
    for result in report.results:
        for message in filter(None, [result.error, *result.warnings]):
            whose.setdefault(message, []).append(f"{short[result.label]} on {result.case}")
    return [
        message if len(names) == len(report.results) else f"{'; '.join(names)}: {message}"
        for message, names in whose.items()
    ]


def _sentence(verdict: SpeedVerdict, short: dict[str, str]) -> str:
    best, other, figure = short[verdict.best], short[verdict.other], FIGURES[verdict.figure].lower()
    if verdict.interval is None:
        return f"{verdict.case}: too few repeats to compare {best} and {other} in {figure}."
    interval = " to ".join(f"{end:.2f}" if end < 1000 else "over 1000" for end in verdict.interval)
    if not verdict.faster:
        return f"{verdict.case}: no clear difference in {figure} between {best} and {other} (a ratio of {interval})."
    doubts = "" if verdict.alternated else " They could not take turns, so the machine's drift is part of this."
    doubts += " The machine was busy, so try it again." if verdict.busy else ""
    claim = f"{_CLAIMS[verdict.figure]} {verdict.times:.2f} times as fast as"
    return f"{verdict.case}: {best} {claim} {other} ({interval}).{doubts}"


def _format(figure: str) -> Callable[[float | None], str]:
    return format_seconds if figure.endswith("_s") else format_rate
