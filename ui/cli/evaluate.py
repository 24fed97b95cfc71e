"""`tokenpace eval` and `tokenpace tune`, which score targets on a person's own cases."""

import re
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import tokenpace
from tokenpace.engine.core.errors import InputError
from tokenpace.ui.cli import options
from tokenpace.ui.cli.options import AsJson, EngineWithFlags, Flags, PromptOptions, ReportOption, SamplingOptions
from tokenpace.ui.cli.output import follow_study, say
from tokenpace.ui.cli.results import check_outputs, finish, show_study
from tokenpace.ui.cli.tasks import OverwriteOption, may_overwrite

_MODEL_HELP = "A target to try. A model with no @ stands for all its devices and precisions. Repeatable."
_VOTE_HELP = "For free text: once the replies are in, mark the good ones yourself, without seeing whose they are."
_P95_HELP = "The time within which 95% of replies must come, such as 1.5."
_BASELINE_HELP = "The --json output of an earlier evaluation. A clear loss of accuracy against it is a failure."
_EXAMPLES_HELP = "A file like the cases'. Each target is also tried with fixed examples from it, and the nearest ones."
_TUNE_MODEL_HELP = "A language model or sentence encoder to try. Repeatable. Default: it chooses them."
_METHOD_HELP = "Try only these: prompt, examples, nearest, words, encoder, lora. Repeatable."
_ABSTAIN_HELP = "Give no answer below this confidence, such as 0.8, or ask the target of --pass-to."
_PASS_HELP = "A larger or remote model that answers when the task is unsure (by default, below 0.8)."


@dataclass
class EvalOptions(PromptOptions, options.CaseOptions):
    """The flags that `eval` and `tune` share."""

    min_accuracy: Annotated[
        str | None, Option(metavar="SHARE", help="The least share of right answers, such as 0.8 or 80%.")
    ] = None
    max_p95_s: Annotated[str | None, Option("--max-p95", metavar="SECONDS", help=_P95_HELP)] = None
    max_memory: options.MaxMemoryOption = None
    users: Annotated[
        list[str] | None, Option(metavar="N,N…", help="Also try with these numbers of people asking at the same time.")
    ] = None
    shots: Annotated[int | None, Option(metavar="N", help="How many examples a prompt shows. Default: 4.")] = None
    overwrite: OverwriteOption = False
    baseline: Annotated[Path | None, Option(metavar="FILE", help=_BASELINE_HELP)] = None
    fresh: options.FreshOption = False
    prefix_cache: Annotated[bool, Option(help="Read the start that all prompts share only once.")] = True


def eval_(
    *,
    cases: Annotated[
        Path | None, Argument(help="A CSV, Excel, JSON, Parquet or text file of cases. Default: 40 built-in tasks.")
    ] = None,
    targets: Annotated[list[str] | None, Option("--model", "-m", metavar="TARGET", help=_MODEL_HELP)] = None,
    examples: Annotated[Path | None, Option(metavar="FILE", help=_EXAMPLES_HELP)] = None,
    save: Annotated[str | None, Option(metavar="NAME", help="Keep the chosen row as the target task:NAME.")] = None,
    vote: Annotated[bool, Option("--vote", help=_VOTE_HELP)] = False,
    output: ReportOption = None,
    as_json: AsJson = False,
    scoring: EvalOptions,
    sampling: SamplingOptions,
    engine: EngineWithFlags,
) -> None:
    """Find which model, prompt and precision does your task, and at what cost.

    Exits with 3 if no target meets your limits or one is worse than the baseline, and with 1 if one did not finish.
    """
    check_outputs(output, cases, examples)
    scoring.overwrite = may_overwrite(engine, save, scoring.overwrite)
    own = options.read_flags(file=cases, targets=targets, examples=examples, save=save)
    study = engine.studies.start(tokenpace.EvalRequest(settings=sampling.settings(engine), **own, **scoring.fields()))
    if vote:
        study = _voted_on(engine, study)
    show_study(engine, study, as_json, output)
    finish(study)


@dataclass(kw_only=True)
class TuneOptions(Flags):
    name: Annotated[str, Option(help="The name to save the task under. It is then the target task:NAME.")]
    test: Annotated[
        Path | None, Option(metavar="FILE", help="Cases to score on. Default: held-out cases, or cross-validation.")
    ] = None
    minutes: Annotated[float, Option(help="The time that it may take, apart from downloads.")] = 10
    targets: Annotated[list[str] | None, Option("--model", "-m", metavar="TARGET", help=_TUNE_MODEL_HELP)] = None
    methods: Annotated[list[str] | None, Option("--method", metavar="NAME", help=_METHOD_HELP)] = None
    abstain_below: Annotated[str | None, Option(metavar="SHARE", help=_ABSTAIN_HELP)] = None
    pass_to: Annotated[str | None, Option(metavar="TARGET", help=_PASS_HELP)] = None


def tune(
    *,
    cases: Annotated[Path, Argument(help="A CSV, Excel, JSON or Parquet file of cases with their expected answers.")],
    tuning: TuneOptions,
    scoring: EvalOptions,
    output: ReportOption = None,
    as_json: AsJson = False,
    sampling: SamplingOptions,
    engine: EngineWithFlags,
) -> None:
    """Find the best way to do your task on this machine, and save it as a target.

    Exits with 3, and saves nothing, if no method does the task within your limits.
    """
    check_outputs(output, cases, tuning.test)
    scoring.overwrite = may_overwrite(engine, tuning.name, scoring.overwrite)
    fields = tuning.fields() | scoring.fields()
    study = engine.studies.start(tokenpace.TuneRequest(file=cases, settings=sampling.settings(engine), **fields))
    say(f"It will try, within {tuning.minutes:g} min:")
    for step in study.latest.plan if study.latest else ():
        say(f"  {step.name}")
    if task := show_study(engine, study, as_json, output).task:
        say(f"Saved. Try it with: tokenpace generate 'your text' -m {task}")
    finish(study)


def _voted_on(engine: "tokenpace.Engine", study: "tokenpace.Study[Any]") -> "tokenpace.Study[Any]":
    """Waits for a new evaluation to end, asks for votes, and returns the study with the votes counted."""
    from tokenpace.engine.studies.evaluate.votes import votable

    try:
        votable(study)
    except InputError:
        engine.studies.delete(study.id)
        raise
    follow_study(study)
    if not study.result().complete:
        return study
    ask_for_votes(engine, study.id)
    return engine.studies.open(study.id)


def ask_for_votes(engine: "tokenpace.Engine", study_id: str) -> None:
    """Shows one case after another until all have a vote or the person stops. Each vote is saved at once."""
    from tokenpace.engine.studies.evaluate.votes import cast_vote, next_ballot

    while ballot := next_ballot(engine.studies, study_id):
        say(f"\nCase {ballot.voted + 1:,} of {ballot.total:,}\n{_quoted(ballot.prompt)}")
        if ballot.reference:
            say(f"Expected\n{_quoted(ballot.reference)}")
        for number, reply in enumerate(ballot.replies, 1):
            say(f"Reply {number}\n{_quoted(reply or '(nothing)')}")
        if (good := _read_vote(len(ballot.replies))) is None:
            return
        cast_vote(engine.studies, study_id, ballot.case, good)


def _read_vote(replies: int) -> list[int] | None:
    numbers = [str(number) for number in range(1, replies + 1)]
    while True:
        say("Which are good? Type their numbers, 0 for none, or q to stop: ", end="")
        line = sys.stdin.readline()
        words = re.findall(r"[^\s,]+", line.lower())
        if not line or words == ["q"]:
            return None
        if words == ["0"] or (words and set(words) <= set(numbers)):
            return [numbers.index(word) for word in words if word != "0"]


def _quoted(text: str) -> str:
    """Marks every line, so that a reply cannot pass for a heading or for another reply."""
    return textwrap.indent(text, "  | ", lambda line: True)
