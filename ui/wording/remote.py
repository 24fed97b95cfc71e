"""Phrases about remote batches that the page and the command share."""

from typing import TYPE_CHECKING

from tokenpace.engine.core.units import format_rate, format_seconds

if TYPE_CHECKING:
    from tokenpace.engine.studies.batch.results import ConcurrencyPoint

CONCURRENCY_COLUMNS = ("Concurrency", "Requests", "Failed", "Throughput", "Latency", "First token")
CONCURRENCY_KEY = "Latency and first token are medians. They include the network and any waiting."


def concurrency_row(point: "ConcurrencyPoint") -> list[str]:
    return [
        str(point.concurrency),
        f"{point.requests:,}",
        f"{point.failed:,}",
        format_rate(point.tokens_per_second),
        format_seconds(point.latency_s),
        format_seconds(point.ttft_s),
    ]
