"""The report of a benchmark: its findings, and what can be done with them."""

import os
from dataclasses import dataclass
from pathlib import Path

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.studies.bench.baseline import DEFAULT_TOLERANCE, Baseline, SpeedChange
from tokenpace.engine.studies.bench.findings import BenchFindings, BenchResult

__all__ = ["BenchReport", "BenchResult"]


@dataclass(frozen=True)
class BenchReport(BenchFindings):
    def export(self, path: str | os.PathLike[str], *, palette: Palette | None = None) -> None:
        """By extension: every run as .csv or .jsonl, or the whole as .md or .html."""
        from tokenpace.ui.report.bench_export import export

        export(self, Path(path), palette)

    def against(self, baseline: str | os.PathLike[str], tolerance: float = DEFAULT_TOLERANCE) -> list[SpeedChange]:
        """How each figure has changed since an earlier `bench --json`. `tolerance` is in percent."""
        return Baseline(Path(baseline), tolerance).changes(self)
