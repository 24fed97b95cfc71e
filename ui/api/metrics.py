"""Counts runs and requests for Prometheus, in a registry that belongs to one server."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from tokenpace.engine.core.run import Run

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
_LABELS = ("target", "kind")


class Metrics:
    def __init__(self, public_name: Callable[[str], str]) -> None:
        self._public_name = public_name
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, namespace="tokenpace", registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, _LABELS, "tokenpace", unit="seconds", registry=registry, buckets=_SECONDS)

        self.responses = counter("api_responses", "Requests to /v1 that have ended", "status")
        self.open_requests = Gauge("tokenpace_api_open_requests", "Requests to /v1 under way", registry=registry)
        self._runs = counter("runs", "Replies that have ended", *_LABELS, "finish_reason")
        self._counts = {
            "prompt_tokens": counter("prompt_tokens", "Tokens fed in", *_LABELS),
            "cached_tokens": counter("cached_tokens", "Tokens fed in that were reused", *_LABELS),
            "completion_tokens": counter("completion_tokens", "Tokens written", *_LABELS),
        }
        self._times = {
            "queue_s": seconds("queue", "Waiting for the device"),
            "ttft_s": seconds("time_to_first_token", "From the start of work to the first token"),
            "total_s": seconds("reply", "From the start of work to the last token"),
        }
        self._token_time = seconds("time_per_output_token", "A reply's mean time from one token to the next")

    def record(self, run: Run) -> None:
        labels = (self._public_name(run.target), run.kind)
        self._runs.labels(*labels, run.finish_reason).inc()
        for field, counter in self._counts.items():
            if (tokens := getattr(run, field)) is not None:
                counter.labels(*labels).inc(tokens)
        for field, histogram in self._times.items():
            if (time_s := getattr(run, field)) is not None:
                histogram.labels(*labels).observe(time_s)
        if run.decode_tps:
            self._token_time.labels(*labels).observe(1 / run.decode_tps)
