"""`tokenpace advise`"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from tokenpace.engine.core.errors import InputError, StorageError
from tokenpace.engine.core.files import read_text, write_atomically
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import parse_counts, parse_seconds
from tokenpace.ui.cli.evaluate import read_template
from tokenpace.ui.cli.options import AsJson, EngineOptions, with_groups
from tokenpace.ui.cli.output import follow, follow_task, print_json, print_table, print_text, say

if TYPE_CHECKING:
    from tokenpace.engine.studies.evaluate.spec import EvalRequest


TASKS_OFFER = "To check answers, add --cases FILE, or --tasks for a small built-in set."


@dataclass
class CaseOptions:
    cases: Annotated[Path | None, Option(metavar="FILE", help="Recommend on these cases, as eval reads them.")] = None
    tasks: Annotated[bool, Option("--tasks", help="Recommend on the built-in checkable tasks.")] = False
    prompt: Annotated[
        list[str] | None, Option(help="For --cases: a template such as 'Label this: {{text}}'. Repeatable.")
    ] = None
    expected: Annotated[str | None, Option(metavar="COLUMN", help="For --cases: the right answers.")] = None
    check: Annotated[str | None, Option(help="For --cases: how a reply is judged, as in eval.")] = None
    system: Annotated[str | None, Option(help="For --cases: the system prompt.")] = None
    json_schema: Annotated[Path | None, Option(metavar="FILE", help="For --cases: the replies' schema.")] = None

    def evaluation(self, column: str | None, raw: bool) -> "EvalRequest | None":
        from tokenpace.engine.core.settings import Settings
        from tokenpace.engine.studies.evaluate.spec import EvalRequest

        if self.cases and self.tasks:
            raise InputError("Give either --cases or --tasks.")
        if not self.cases and (self.prompt or self.expected or self.check or self.system or self.json_schema):
            raise InputError("--prompt, --expected, --check, --system and --json-schema apply to --cases. Name a file.")
        if not self.cases:
            return EvalRequest() if self.tasks else None
        return EvalRequest(
            file=self.cases,
            column=column,
            raw=raw,
            prompts=[read_template(text) for text in self.prompt or ()],
            expected=self.expected,
            check=self.check,
            system=self.system,
            settings=Settings(json_schema=read_text(self.json_schema) if self.json_schema else None),
        )


@with_groups
def advise(
    task: CaseOptions,
    options: EngineOptions,
    models: Annotated[list[str], typer.Argument(metavar="MODEL…", help="MODEL@DEVICE tries that device only.")],
    max_memory: Annotated[str | None, Option(metavar="SIZE", help="The most memory, such as 4GB.")] = None,
    max_ttft: Annotated[
        str | None, Option(metavar="SECONDS", help="The longest wait for the first token, such as 0.5 or 500ms.")
    ] = None,
    max_kl: Annotated[float | None, Option(help="The most quality loss, as mean KL divergence, such as 0.01.")] = None,
    prompts: Annotated[Path | None, Option(metavar="FILE", help="Measure on these. Default: built-in texts.")] = None,
    column: Annotated[str | None, Option(help="The column or JSON key that holds the prompts.")] = None,
    raw: Annotated[bool, Option("--raw", help="Send your prompts with no chat template.")] = False,
    prompt_tokens: Annotated[int | None, Option(help="How long your prompts are. Default: 128.")] = None,
    reply_tokens: Annotated[int, Option(help="How long your replies are.")] = 64,
    users: Annotated[int, Option(help="How many ask at once.")] = 1,
    threads: Annotated[
        str | None, Option(metavar="N,N…", help="Thread counts to try, or none. Default: half the cores, and all.")
    ] = None,
    every_option: Annotated[
        bool, Option("--all", help="Measure in full even the options that are far too slow.")
    ] = False,
    repeats: Annotated[int, Option(help="Timed runs of each option.")] = 5,
    plan: Annotated[bool, Option("--plan", help="Only list the options, and the time and disk needed.")] = False,
    fresh: Annotated[bool, Option("--fresh", help="Measure again what is already known.")] = False,
    script: Annotated[Path | None, Option(metavar="FILE", help="Write a script that runs the winner.")] = None,
    export: Annotated[Path | None, Option(metavar="FOLDER", help="Copy the winner's converted folder here.")] = None,
    as_json: AsJson = False,
) -> None:
    """Measure each runtime, precision and thread count for some models, and recommend one."""
    from tokenpace.engine.models.inventory import check_destination
    from tokenpace.engine.studies.advice.spec import AdviceRequest
    from tokenpace.ui.report import advice as wording

    request = AdviceRequest(
        models=models,
        file=prompts,
        column=column,
        raw=raw and (bool(prompts) or not task.cases),
        max_memory=max_memory,
        max_ttft_s=None if max_ttft is None else parse_seconds(max_ttft),
        max_kl=max_kl,
        repeats=repeats,
        fresh=fresh,
        prompt_tokens=prompt_tokens,
        reply_tokens=reply_tokens,
        users=users,
        threads=None if threads is None else () if threads == "none" else parse_counts(threads, "--threads"),
        every_option=every_option,
        evaluation=task.evaluation(None if prompts else column, raw),
    )
    if export:
        check_destination(export)
    if script and script.is_dir():
        raise InputError(f"{script} is a folder. Name a file for the script, such as run_model.py.")
    with options.open() as engine:
        advice = engine.plan_advice(request)
        steps = [f"{target}: {work}" for target, work in wording.plan_rows(advice)]
        for line in [*steps, *(f"Unavailable: {reason}" for reason in advice.unavailable), wording.plan(advice)]:
            print_text(f"{line}\n") if plan and not as_json else say(line)
        if not plan:
            advice = follow_task(engine.studies.start(request))
        if as_json:
            print_json(advice)
        elif not plan:
            print_table(*wording.table(advice))
            print_text(f"\n{wording.mix(request)} {wording.key(advice)}\n\n{advice.reason}\n")
        for line in [*wording.automatic(advice), *([TASKS_OFFER] if advice.best_of_each and not plan else [])]:
            say(line)
        for warning in wording.warnings(advice):
            say(f"Warning: {warning}")
        if (script or export) and not (plan or advice.recommended):
            say("Nothing was written, since no option is recommended.")
        if script and advice.script:
            try:
                write_atomically(script, advice.script)
            except OSError as error:
                raise StorageError(f"Cannot write {script}: {error.strerror}.") from error
            say(f"Wrote {script}")
        elif script and advice.recommended and not plan:
            say(f"No script was written: there is none for {advice.recommended}.")
        if export and advice.recommended and not plan:
            if Target.parse(advice.recommended).traits.converts:
                follow(engine.models.export(advice.recommended, export))
                say(f"Wrote {export}")
            else:
                say("Nothing was exported: its backend runs the model's own files, so there is no converted folder.")
    if not plan and (not advice.complete or all("error" in c.excluded_by for c in advice.candidates)):
        raise typer.Exit(1)
