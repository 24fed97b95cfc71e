"""`tokenpace tune`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tokenpace.ui.cli.evaluate import EvalOptions
from tokenpace.ui.cli.options import (
    AsJson,
    CaseOptions,
    EngineOptions,
    LimitOptions,
    PromptOptions,
    ReportOption,
    SamplingOptions,
    with_groups,
)
from tokenpace.ui.cli.output import say
from tokenpace.ui.cli.results import check_outputs, finish, show_study
from tokenpace.ui.wording.typed import read_typed

_MODEL_HELP = "A language model or sentence encoder to try. Repeatable. Default: it chooses them."
_METHOD_HELP = "Try only these: prompt, examples, nearest, words, encoder, lora. Repeatable."
_ABSTAIN_HELP = "Give no answer below this confidence, such as 0.8, or ask the target of --pass-to."
_PASS_HELP = "A larger or remote model that answers when the task is unsure (by default, below 0.8)."


@with_groups
def tune(
    *,
    cases: Annotated[Path, Argument(help="A CSV, Excel, JSON or Parquet file of cases with their expected answers.")],
    name: Annotated[str, Option(help="The name to save the task under. It is then the target task:NAME.")],
    test: Annotated[
        Path | None, Option(metavar="FILE", help="Cases to score on. Default: held-out cases, or cross-validation.")
    ] = None,
    minutes: Annotated[float, Option(help="The time that it may take, apart from downloads.")] = 10,
    model: Annotated[list[str] | None, Option("--model", "-m", metavar="TARGET", help=_MODEL_HELP)] = None,
    method: Annotated[list[str] | None, Option(metavar="NAME", help=_METHOD_HELP)] = None,
    abstain_below: Annotated[str | None, Option(metavar="SHARE", help=_ABSTAIN_HELP)] = None,
    pass_to: Annotated[str | None, Option(metavar="TARGET", help=_PASS_HELP)] = None,
    task: CaseOptions,
    limits: LimitOptions,
    scoring: EvalOptions,
    output: ReportOption = None,
    as_json: AsJson = False,
    prompting: PromptOptions,
    sampling: SamplingOptions,
    options: EngineOptions,
) -> None:
    """Find the best way to do your task on this machine, and save it as a target.

    Exits with 3, and saves nothing, if no method does the task within your limits.
    """
    from tokenpace.engine.studies.tune.records import TuneRequest

    for source in (cases, test):
        check_outputs(output or (), source)
    with options.open() as engine:
        request = TuneRequest(
            file=cases,
            name=name,
            test=test,
            minutes=minutes,
            targets=model or (),
            methods=method or (),
            pass_to=pass_to,
            settings=sampling.settings(engine),
            **read_typed(abstain_below=abstain_below) | task.fields() | limits.fields() | prompting.fields(),
            **scoring.fields(engine, name),
        )
        study = engine.studies.start(request)
        say(f"It will try, within {minutes:g} min:")
        for step in study.latest.plan if study.latest else ():
            say(f"  {step.name}")
        if (result := show_study(engine, study, as_json, output or ())).task:
            say(f"Saved. Try it with: tokenpace generate 'your text' -m {result.task}")
        finish(study)
