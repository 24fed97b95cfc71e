"""A quality measurement as a study. A resumed one begins again."""

from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.core.events import Event, Measured
from tokenpace.engine.core.quality import QualityReport
from tokenpace.engine.studies.kind import StudyContext, StudyKind, Work
from tokenpace.engine.studies.quality.measurement import Measurement
from tokenpace.engine.studies.quality.spec import QualityRequest


def _prepare(request: QualityRequest, context: StudyContext[QualityReport]) -> Work:
    def note(event: Event) -> None:
        if isinstance(event, Measured):
            context.publish(event.report)
        context.job.emit(event)

    return lambda: Measurement(context.router.local, context.job.part(note), context.home / "scratch").run(request)


QUALITY = StudyKind(
    name="quality",
    request=QualityRequest,
    result=QualityReport,
    activity="a quality measurement",
    title=lambda request: short_name(request.target),
    outcome=lambda report: f"{report.drift.capitalize()} drift, perplexity {report.perplexity_change_percent:+.1f}%",
    prepare=_prepare,
)
