"""`tokenpace eval`"""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from tokenpace.engine.core.errors import InputError, StorageError
from tokenpace.engine.core.files import write_atomically
from tokenpace.engine.core.units import parse_counts, parse_seconds, parse_share
from tokenpace.ui.cli.options import AsJson, EngineOptions, PromptOptions, RawOption, SamplingOptions, with_groups
from tokenpace.ui.cli.output import follow_task, print_json, print_table, print_text, say
from tokenpace.ui.cli.stdin import read_saved_text

if TYPE_CHECKING:
    from tokenpace.engine.studies.evaluate.results import EvalReport

REQUIREMENT_MISSED = 3


@with_groups
def evaluate(
    prompting: PromptOptions,
    sampling: SamplingOptions,
    options: EngineOptions,
    cases: Annotated[
        Path | None, typer.Argument(help="A file of cases, in any form that batch reads. Default: the built-in tasks.")
    ] = None,
    model: Annotated[
        list[str] | None,
        Option(
            "--model", "-m", metavar="TARGET", help="A target, or a model with no @ for all its options. Repeatable."
        ),
    ] = None,
    prompt: Annotated[
        list[str] | None,
        Option("--prompt", "-p", help="A template such as 'Label this: {{text}}', or a file with one. Repeatable."),
    ] = None,
    column: Annotated[str | None, Option(help="With no template, the column or key that holds the prompts.")] = None,
    expected: Annotated[
        str | None, Option(metavar="COLUMN", help="The right answers. Default: expected, answer, label or output.")
    ] = None,
    check: Annotated[
        str | None,
        Option(help="exact (the default), contains, regex, regex:PATTERN, number, choice, json:PATH or tool."),
    ] = None,
    choices: Annotated[
        str | None, Option(metavar="A,B…", help="The answers for choice to rank. Default: the expected ones.")
    ] = None,
    tools: Annotated[Path | None, Option(metavar="FILE", help="A JSON list of tools that the model may call.")] = None,
    raw: RawOption = False,
    min_accuracy: Annotated[str | None, Option(metavar="SHARE", help="Such as 0.8, or 80%.")] = None,
    max_p95: Annotated[str | None, Option(metavar="SECONDS", help="The time that 95% of replies must keep to.")] = None,
    max_memory: Annotated[str | None, Option(metavar="SIZE", help="For the whole process, such as 1GB.")] = None,
    users: Annotated[
        list[str] | None, Option(metavar="N[,N…]", help="Also serve the cases to this many users at once.")
    ] = None,
    baseline: Annotated[
        Path | None, Option(metavar="FILE", help="An earlier --json result, from which no row may regress.")
    ] = None,
    fresh: Annotated[bool, Option("--fresh", help="Measure again what was measured before.")] = False,
    prefix_cache: Annotated[bool, Option(help="Read what the prompts share only once.")] = True,
    output: Annotated[Path | None, Option("--output", "-o", help="Write a report, as one .html file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Find which model, prompt and precision does your task, and at what cost.

    Exits with 3 if no row meets the requirements, or if one has regressed from the baseline.
    """
    from tokenpace.engine.core.appearance import Palette
    from tokenpace.engine.studies.evaluate.spec import EvalRequest
    from tokenpace.ui.report.evaluate_document import to_html

    if output:
        _check_output(output, cases)
    with options.open() as engine:
        request = EvalRequest(
            **({"targets": model} if model else {}),
            file=cases,
            column=column,
            prompts=[read_template(text) for text in prompt or ()],
            expected=expected,
            check=check,
            choices=[choice.strip() for choice in choices.split("|" if "|" in choices else ",")] if choices else (),
            tools=read_saved_text(tools) if tools else (),
            raw=raw,
            settings=sampling.settings(engine),
            min_accuracy=None if min_accuracy is None else parse_share(min_accuracy),
            max_p95_s=None if max_p95 is None else parse_seconds(max_p95),
            max_memory=max_memory,
            users=parse_counts(" ".join(users or ()), "--users"),
            baseline=baseline,
            fresh=fresh,
            prefix_cache=prefix_cache,
            **prompting.fields(),
        )
        study = engine.studies.start(request)
        said = study.latest.warnings if study.latest else []
        for warning in said:
            say(f"Warning: {warning}")
        report = follow_task(study)
        if as_json or output:
            report = report.with_cases(study.items)
        if output:
            _save(output, to_html(report, Palette(engine.history.targets())))
    _show(report, as_json, said)
    if output:
        say(f"The report is in {output}.")
    if not report.complete:
        say(f"Stopped. Run the same command{' without --fresh' * fresh} to go on.")
        raise typer.Exit(1)
    for line in report.missed:
        say(f"Missed: {line}")
    if report.missed:
        raise typer.Exit(REQUIREMENT_MISSED)


def _show(report: "EvalReport", as_json: bool, said: list[str]) -> None:
    from tokenpace.ui.report.evaluate_tables import notes, sections

    if as_json:
        print_json(report)
    else:
        print_text(f"{report.reason}\n")
        for section in sections(report):
            print_text(f"\n{section.title}\n")
            print_table(section.columns, section.rows)
            print_text("".join(f"{line}\n" for line in section.lines))
    for warning in notes(report)[len(said) :]:
        say(f"Warning: {warning}")


def read_template(text: str) -> str:
    names_a_file = "{{" not in text and (os.path.isfile(text) or re.fullmatch(r"\S+\.\w{1,6}", text))  # noqa: PTH113
    return read_saved_text(Path(text)) if names_a_file else text


def _check_output(path: Path, cases: Path | None) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report is HTML, so end {path.name} in .html. For JSON, use --json > FILE.")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write {path}. Name a file in a folder that exists and can be written.")
    if cases and path.resolve() == cases.resolve():
        raise InputError(f"{path} is the input. Choose another file for the report.")


def _save(path: Path, page: str) -> None:
    try:
        write_atomically(path, page)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}. The replies are kept: run it again.") from error
