"""`tokenpace quality`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from tokenpace.engine.core.target import DEFAULT_MODEL
from tokenpace.ui.cli.options import (
    AsJson,
    ColumnOption,
    EngineOptions,
    PromptOptions,
    RawOption,
    ReportOption,
    TargetOption,
    with_groups,
)
from tokenpace.ui.cli.results import check_outputs, finish, show_study

_REFERENCE_HELP = "The target to compare with. Default: the same model at the highest precision that fits."
_PROMPTS_HELP = "Measure on the reference's replies to these prompts. Default: built-in texts."


@with_groups
def quality(
    *,
    model: TargetOption = DEFAULT_MODEL,
    reference: Annotated[str | None, Option(metavar="TARGET", help=_REFERENCE_HELP)] = None,
    prompts: Annotated[Path | None, Option(metavar="FILE", help=_PROMPTS_HELP)] = None,
    column: ColumnOption = None,
    raw: RawOption = False,
    max_tokens: Annotated[int, Option(help="The longest reply to one of your prompts, in tokens.")] = 128,
    output: ReportOption = None,
    as_json: AsJson = False,
    prompting: PromptOptions,
    options: EngineOptions,
) -> None:
    """Find what a lower precision loses, and whether to use it."""
    from tokenpace.engine.studies.quality import QualityRequest

    check_outputs(output or (), prompts)
    asked = {"file": prompts, "column": column, "raw": raw, "max_tokens": max_tokens}
    request = QualityRequest(target=model, reference=reference, **asked, **prompting.fields())
    with options.open() as engine:
        study = engine.studies.start(request)
        show_study(engine, study, as_json, output or ())
        finish(study)
