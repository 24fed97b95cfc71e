"""The report of a batch: its progress and its speed. The replies are in the batch's output file."""

from tokenpace.engine.analysis.verdict import Verdict
from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.units import count, format_duration, format_rate, format_seconds
from tokenpace.engine.studies.batch.records import Batch, BatchResult
from tokenpace.ui.report.model import Axis, Chart, Point, Report, Series, Table

STATES = {"done": "Finished", "cancelled": "Stopped", "interrupted": "Interrupted", "failed": "Failed"}


def batch_report(result: BatchResult, palette: Palette, batch: Batch, state: str) -> Report:
    """Returns a batch's report. `state` says whether its study is running, or how it ended."""
    headline = f"{STATES.get(state, 'Running')}: {result.done:,} of {count(result.total, 'result')}"
    headline += f", {result.failed:,} failed." if result.failed else "."
    is_whole = state == "done" and not result.failed
    points = sorted(result.by_concurrency, key=lambda point: point.concurrency)
    cells = [
        [
            *(f"{number:,}" for number in (point.concurrency, point.requests, point.failed)),
            format_rate(point.tokens_per_second),
            *map(format_seconds, (point.latency_s, point.ttft_s)),
        ]
        for point in points
    ]
    columns = ("Concurrency", "Requests", "Failed", "Throughput", "Latency", "First token")
    note = "Latency and first token are medians. They include the network and any waiting."
    curve = [
        Point(point.latency_s, point.tokens_per_second, label=f"{point.concurrency} at once")
        for point in points
        if point.latency_s and point.tokens_per_second
    ]
    series = [Series(palette.name(batch.target), batch.target, curve)] if len(curve) > 1 else []
    return Report(
        "Batch",
        Verdict("measured" if is_whole else "incomplete", headline, _speed(result)),
        notices=result.warnings,
        target=batch.target,
        tables=[Table("Requests at once", columns, cells, [note])],
        charts=[Chart("Throughput against latency", Axis("Seconds for a reply"), Axis("Tokens a second"), series)],
    )


def _speed(result: BatchResult) -> tuple[str, ...]:
    """Says how many tokens were written and how fast. After a resume, only the last part has been timed."""
    said = [f"{count(result.completion_tokens, 'token')} in all, with the seed {result.seed}."]
    if rate := result.tokens_per_second:
        part = f"{result.resumed:,} results are from before. The others, with " if result.resumed else ""
        tokens = count(result.timed_tokens or round(rate * result.duration_seconds), "token")
        seconds = result.duration_seconds
        took = f"took {format_seconds(seconds) if seconds < 10 else format_duration(seconds)}, at {format_rate(rate)}."
        said.append(f"{part}{tokens}, {took}" if part else f"They {took}")
    return tuple(said)
