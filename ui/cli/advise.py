"""`tokenpace advise`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tokenpace.engine.core.errors import InputError, StorageError
from tokenpace.engine.core.files import read_text, write_atomically
from tokenpace.engine.core.target import Target
from tokenpace.ui.cli.options import (
    AsJson,
    CaseOptions,
    EngineOptions,
    FreshOption,
    MaxMemoryOption,
    ReportOption,
    SchemaOption,
    SystemOption,
    with_groups,
)
from tokenpace.ui.cli.output import follow, print_json, print_section, say
from tokenpace.ui.cli.results import check_outputs, finish, palette_of, show_study
from tokenpace.ui.wording.typed import read_typed

if TYPE_CHECKING:
    from tokenpace.engine.engine import Engine
    from tokenpace.engine.studies.advice.records import Advice

_MODELS_HELP = "The models to consider. MODEL@DEVICE or MODEL@DEVICE/PRECISION narrows what is tried."
_THREADS_HELP = "Thread counts to try beside the runtime's own, or none. Default: half the cores, and all."
_TTFT_HELP = "The longest wait for the first token, such as 0.5 or 500ms."
_KL_HELP = "The most quality loss, as mean KL divergence. Under 0.01 is negligible, and under 0.05 small."


@with_groups
def advise(
    *,
    models: Annotated[list[str], Argument(metavar="MODEL…", help=_MODELS_HELP)],
    max_memory: MaxMemoryOption = None,
    max_ttft: Annotated[str | None, Option(metavar="SECONDS", help=_TTFT_HELP)] = None,
    max_kl: Annotated[float | None, Option(help=_KL_HELP)] = None,
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="Measure on your own prompts. Default: built-in texts.")
    ] = None,
    prompt_tokens: Annotated[int | None, Option(help="How long your prompts are, in tokens. Default: 128.")] = None,
    reply_tokens: Annotated[int, Option(help="How long your replies are, in tokens.")] = 64,
    users: Annotated[int, Option(help="How many people ask at the same time.")] = 1,
    threads: Annotated[str | None, Option(metavar="N,N…", help=_THREADS_HELP)] = None,
    every_option: Annotated[
        bool, Option("--all", help="Measure every option in full, even those that are far too slow.")
    ] = False,
    repeats: Annotated[int, Option(help="How often each option is timed.")] = 5,
    plan: Annotated[bool, Option("--plan", help="Only list the options, with the time and disk they need.")] = False,
    fresh: FreshOption = False,
    cases: Annotated[
        Path | None, Option(metavar="FILE", help="Also check answers on these cases, as eval does, and go by that.")
    ] = None,
    tasks: Annotated[bool, Option("--tasks", help="Also check answers on the built-in tasks, and go by that.")] = False,
    task: CaseOptions,
    system: SystemOption = None,
    json_schema: SchemaOption = None,
    script: Annotated[
        Path | None, Option(metavar="FILE", help="Write a Python script that runs the recommended option by itself.")
    ] = None,
    export: Annotated[
        Path | None, Option(metavar="FOLDER", help="Copy the recommended option's converted files to this folder.")
    ] = None,
    output: ReportOption = None,
    as_json: AsJson = False,
    options: EngineOptions,
) -> None:
    """Find the best runtime, precision and thread count for some models on this machine.

    Exits with 3 if no option fits your limits, and with 1 if the measurements did not finish.
    """
    from tokenpace.engine.core.settings import Settings
    from tokenpace.engine.models import inventory
    from tokenpace.engine.studies.advice.records import AdviceRequest
    from tokenpace.engine.studies.evaluate.records import EvalRequest
    from tokenpace.ui.report.advice import plan_table

    of_cases = task.fields() | {"system": system}
    of_prompts = {name: of_cases.pop(name) for name in ("column", "raw") if prompts or not cases}
    if cases and tasks:
        raise InputError("Give either --cases or --tasks.")
    if not cases and (json_schema or any(of_cases.values())):
        raise InputError("A prompt, a check, a system prompt, tools and a schema apply to --cases. Name a file.")
    settings = Settings(json_schema=read_text(json_schema) if json_schema else None)
    evaluation = EvalRequest(file=cases, settings=settings, **of_cases | {"raw": task.raw}) if cases else None
    request = AdviceRequest(
        models=models,
        file=prompts,
        max_kl=max_kl,
        repeats=repeats,
        fresh=fresh,
        prompt_tokens=prompt_tokens,
        reply_tokens=reply_tokens,
        users=users,
        every_option=every_option,
        evaluation=EvalRequest() if tasks else evaluation,
        **of_prompts,
        **read_typed(max_memory=max_memory, max_ttft_s=max_ttft),
        **({"threads": ()} if threads == "none" else read_typed(threads=threads)),
    )
    check_outputs(output or (), cases or prompts)
    if export:
        inventory.check_destination(export)
    if script and script.is_dir():
        raise InputError(f"{script} is a folder. Name a file, such as run_model.py.", field="script")
    with options.open() as engine:
        advice = engine.plan_advice(request)
        print_section(plan_table(advice, palette_of(engine)), aside=as_json or not plan)
        if plan:
            return print_json(advice) if as_json else None
        study = engine.studies.start(request)
        advice = show_study(engine, study, as_json, output or ())
        if advice.best_of_each:
            say("To check answers too, add --cases FILE, or --tasks for a small built-in set.")
        _hand_over(engine, advice, script, export)
        finish(study)


def _hand_over(engine: "Engine", advice: "Advice", script: Path | None, export: Path | None) -> None:
    """Writes the script and the converted folder of the recommended option, or says why there is none."""
    if not advice.recommended:
        return say("Nothing was written, since no option is recommended.") if script or export else None
    if script and advice.script:
        try:
            write_atomically(script, advice.script)
        except OSError as error:
            raise StorageError(f"Cannot write {script}: {error.strerror}.") from error
        say(f"Wrote {script}")
    elif script:
        say(f"No script was written: there is none for {advice.recommended}.")
    if export and Target.parse(advice.recommended).traits.converts:
        follow(engine.models.export(advice.recommended, export))
        say(f"Wrote {export}")
    elif export:
        say("Nothing was exported: its backend runs the model's own files, so there is no converted folder.")
