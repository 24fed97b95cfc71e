"""An evaluation as a study. Each cell is an item, so a resumed one asks only what it has not yet."""

from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.studies.evaluate.results import EvalReport
from tokenpace.engine.studies.evaluate.runner import EvalRunner
from tokenpace.engine.studies.evaluate.spec import EvalRequest
from tokenpace.engine.studies.kind import StudyKind


def _title(request: EvalRequest) -> str:
    source = request.file.name if request.file else "Built-in tasks" if request.built_in else "Typed cases"
    return f"{source} on {', '.join(map(short_name, request.targets))}"


EVALUATE = StudyKind(
    name="evaluate",
    request=EvalRequest,
    result=EvalReport,
    activity="an evaluation",
    title=_title,
    outcome=lambda report: report.reason.partition(": ")[0],
    prepare=lambda request, context: EvalRunner(context, request, context.publish).run,
    timed=True,
)
