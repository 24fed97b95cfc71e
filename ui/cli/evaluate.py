"""`tokenpace eval`"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tokenpace.ui.cli.options import (
    AsJson,
    CaseOptions,
    EngineOptions,
    FreshOption,
    LimitOptions,
    PromptOptions,
    ReportOption,
    SamplingOptions,
    with_groups,
)
from tokenpace.ui.cli.results import check_outputs, finish, show_study
from tokenpace.ui.cli.tasks import OverwriteOption, may_overwrite
from tokenpace.ui.cli.vote import voted_on

if TYPE_CHECKING:
    from tokenpace.engine.engine import Engine

_MODEL_HELP = "A target to try. A model with no @ stands for all its devices and precisions. Repeatable."
_VOTE_HELP = "For free text: once the replies are in, mark the good ones yourself, without seeing whose they are."
_BASELINE_HELP = "The --json output of an earlier evaluation. A clear loss of accuracy against it is a failure."
_EXAMPLES_HELP = "A file like the cases'. Each target is also tried with fixed examples from it, and the nearest ones."


@dataclass
class EvalOptions:
    """The other flags that `eval` and `tune` share."""

    shots: Annotated[int | None, Option(metavar="N", help="How many examples a prompt shows. Default: 4.")] = None
    overwrite: OverwriteOption = False
    baseline: Annotated[Path | None, Option(metavar="FILE", help=_BASELINE_HELP)] = None
    fresh: FreshOption = False
    prefix_cache: Annotated[bool, Option(help="Read the start that all prompts share only once.")] = True

    def fields(self, engine: "Engine", task_name: str | None) -> dict[str, Any]:
        return vars(self) | {"overwrite": may_overwrite(engine, task_name, self.overwrite)}


@with_groups
def evaluate(
    *,
    cases: Annotated[
        Path | None, Argument(help="A CSV, Excel, JSON, Parquet or text file of cases. Default: 40 built-in tasks.")
    ] = None,
    model: Annotated[list[str] | None, Option("--model", "-m", metavar="TARGET", help=_MODEL_HELP)] = None,
    task: CaseOptions,
    limits: LimitOptions,
    examples: Annotated[Path | None, Option(metavar="FILE", help=_EXAMPLES_HELP)] = None,
    save: Annotated[str | None, Option(metavar="NAME", help="Keep the chosen row as the target task:NAME.")] = None,
    scoring: EvalOptions,
    vote: Annotated[bool, Option("--vote", help=_VOTE_HELP)] = False,
    output: ReportOption = None,
    as_json: AsJson = False,
    prompting: PromptOptions,
    sampling: SamplingOptions,
    options: EngineOptions,
) -> None:
    """Find which model, prompt and precision does your task, and at what cost.

    Exits with 3 if no target meets your limits or one is worse than the baseline, and with 1 if one did not finish.
    """
    from tokenpace.engine.studies.evaluate.records import EvalRequest

    check_outputs(output or (), cases)
    with options.open() as engine:
        request = EvalRequest(
            **({"targets": model} if model else {}),
            file=cases,
            settings=sampling.settings(engine),
            examples=examples,
            save=save,
            **scoring.fields(engine, save),
            **task.fields() | limits.fields() | prompting.fields(),
        )
        study = engine.studies.start(request)
        study = voted_on(engine.studies, study) if vote else study
        show_study(engine, study, as_json, output or ())
        finish(study)
