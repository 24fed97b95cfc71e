"""Benchmarks."""

from tokenpace.engine.studies.bench.baseline import DEFAULT_TOLERANCE, Baseline
from tokenpace.engine.studies.bench.charts import MAX_CHARTS, Chart, charts
from tokenpace.engine.studies.bench.export import check_destination
from tokenpace.engine.studies.bench.results import BenchReport
from tokenpace.engine.studies.bench.spec import DEFAULT_REPEATS, DEFAULT_WORKLOAD, Benchmark
from tokenpace.engine.studies.bench.tables import COMPARISONS, WARNINGS, Section, headline, overview, sections
from tokenpace.engine.studies.bench.workloads import names_a_workload
