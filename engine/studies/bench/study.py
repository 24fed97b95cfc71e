"""A benchmark as a study. A resumed one is timed afresh, since repeats that are hours apart do not compare."""

from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.core.units import count
from tokenpace.engine.studies.bench.results import BenchReport
from tokenpace.engine.studies.bench.runner import BenchRunner
from tokenpace.engine.studies.bench.spec import Benchmark
from tokenpace.engine.studies.kind import StudyContext, StudyKind, Work


def _prepare(request: Benchmark, context: StudyContext[BenchReport]) -> Work:
    return BenchRunner(context.router, context.models, request, context.job, context.publish).run


BENCH = StudyKind(
    name="bench",
    request=Benchmark,
    result=BenchReport,
    activity="a benchmark",
    title=lambda request: ", ".join(map(short_name, request.targets)),
    outcome=lambda report: count(sum(result.repeats for result in report.results), "timed repeat"),
    prepare=_prepare,
    timed=True,
)
