"""`tokenpace quality`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from tokenpace.engine.core.target import DEFAULT_MODEL
from tokenpace.ui.cli.options import AsJson, EngineOptions, PromptOptions, RawOption, TargetOption, with_groups
from tokenpace.ui.cli.output import follow_task, print_json, print_table, print_text, say


@with_groups
def quality(
    prompting: PromptOptions,
    options: EngineOptions,
    model: TargetOption = DEFAULT_MODEL,
    reference: Annotated[
        str | None, Option(metavar="TARGET", help="Default: the same model at the highest precision that fits.")
    ] = None,
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="Score the reference's replies to these. Default: built-in texts.")
    ] = None,
    column: Annotated[str | None, Option(help="The column or JSON key that holds the prompts.")] = None,
    raw: RawOption = False,
    max_tokens: Annotated[int, Option(help="The longest reply to a prompt.")] = 128,
    as_json: AsJson = False,
) -> None:
    """Measure what a target loses against a reference, on the same tokens."""
    from tokenpace.engine.studies.quality.spec import QualityRequest
    from tokenpace.ui.report import quality as wording

    request = QualityRequest(
        target=model,
        reference=reference,
        file=prompts,
        column=column,
        raw=raw,
        max_tokens=max_tokens,
        **prompting.fields(),
    )
    with options.open() as engine:
        report = follow_task(engine.studies.start(request))
    if as_json:
        print_json(report)
    else:
        print_text(f"{report.verdict}\n\n{wording.quality_summary(report)}\n\n")
        print_table(wording.QUALITY_COLUMNS, wording.quality_rows(report))
        print_text("\n")
        print_table(wording.SCALE_COLUMNS, wording.scale_rows(report))
        print_text(f"{wording.SCALE_KEY}\n")
        if report.worst_tokens:
            print_text(f"\n{wording.WORST_TOKEN_KEY}\n")
            print_table(wording.WORST_TOKEN_COLUMNS, wording.worst_token_rows(report))
    for warning in report.warnings:
        say(f"Warning: {warning}")
