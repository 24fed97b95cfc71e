"""Advice as a study. A resumed one measures only what is not known yet."""

from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.studies.advice.advisor import Advisor
from tokenpace.engine.studies.advice.spec import Advice, AdviceRequest
from tokenpace.engine.studies.kind import StudyContext, StudyKind, Work


def _prepare(request: AdviceRequest, context: StudyContext[Advice]) -> Work:
    Advisor(context, request)
    # It is made again when its turn has come, so that it finds what an earlier one has measured.
    return lambda: Advisor(context, request).run(context)


ADVICE = StudyKind(
    name="advice",
    request=AdviceRequest,
    result=Advice,
    activity="the advisor's measurements",
    title=lambda request: ", ".join(map(short_name, request.models)),
    outcome=lambda advice: f"Run {short_name(advice.recommended)}" if advice.recommended else "No recommendation",
    prepare=_prepare,
    timed=True,
)
