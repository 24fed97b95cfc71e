"""`tokenpace advise`"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from tokenpace.engine.core.errors import InputError, StorageError
from tokenpace.engine.core.files import write_atomically
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import parse_seconds
from tokenpace.ui.cli.options import AsJson, EngineOptions, with_groups
from tokenpace.ui.cli.output import follow, follow_task, print_json, print_table, print_text, say


@with_groups
def advise(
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
    repeats: Annotated[int, Option(help="Timed runs of each option.")] = 5,
    plan: Annotated[bool, Option("--plan", help="Only list the options, and the time and disk needed.")] = False,
    fresh: Annotated[bool, Option("--fresh", help="Measure again what is already known.")] = False,
    script: Annotated[Path | None, Option(metavar="FILE", help="Write a script that runs the winner.")] = None,
    export: Annotated[Path | None, Option(metavar="FOLDER", help="Copy the winner's converted folder here.")] = None,
    as_json: AsJson = False,
) -> None:
    """Measure each device and precision for some models, and recommend one."""
    from tokenpace.engine.models.inventory import check_destination
    from tokenpace.engine.studies.advice.spec import AdviceRequest
    from tokenpace.ui.wording import advice as wording

    request = AdviceRequest(
        models=models,
        file=prompts,
        column=column,
        raw=raw,
        max_memory=max_memory,
        max_ttft_s=None if max_ttft is None else parse_seconds(max_ttft),
        max_kl=max_kl,
        repeats=repeats,
        fresh=fresh,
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
            advice = follow_task(engine.start_advice(request))
        if as_json:
            print_json(advice)
        elif not plan:
            print_table(wording.COLUMNS, wording.rows(advice))
            print_text(f"\n{wording.key(advice)}\n\n{advice.reason}\n")
        for warning in wording.warnings(advice):
            say(f"Warning: {warning}")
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
