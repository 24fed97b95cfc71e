"""`tokenpace bench`, `quality` and `advise`, which measure targets' speed and what their precision loses."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import tokenpace
from tokenpace.engine.core.errors import InputError, StorageError
from tokenpace.engine.core.files import write_atomically
from tokenpace.engine.core.target import DEFAULT_MODEL, Target
from tokenpace.ui.cli import options
from tokenpace.ui.cli.options import AsJson, EngineWithFlags, Flags, PromptOptions, ReportOption, read_flags
from tokenpace.ui.cli.output import print_json, print_section, say, wait_for
from tokenpace.ui.cli.results import check_outputs, finish, palette_of, show_study

_WORKLOAD_HELP = (
    "What to time: chat (the default), extract, extract-json, story, edit or a preset of your own; tokens in and out, "
    "such as 512x128, or 128,512,2048x64 for several lengths; or a file of prompts. Repeatable."
)
_OUTPUT_HELP = "Write the report (.html or .md), or every run (.csv or .jsonl). Repeatable."
_BASELINE_HELP = "The --json output of an earlier benchmark. Anything that is clearly slower than there is a failure."
_REFERENCE_HELP = "The target to compare with. Default: the same model at the highest precision that fits."
_PROMPTS_HELP = "Measure on the reference's replies to these prompts. Default: built-in texts."
_MODELS_HELP = "The models to consider. MODEL@DEVICE or MODEL@DEVICE/PRECISION narrows what is tried."
_THREADS_HELP = "Thread counts to try beside the runtime's own, or none. Default: half the cores, and all."
_TTFT_HELP = "The longest wait for the first token, such as 0.5 or 500ms."
_KL_HELP = "The most quality loss, as mean KL divergence. Under 0.01 is negligible, and under 0.05 small."


@dataclass
class BenchOptions(PromptOptions):
    repeats: Annotated[int, Option(help="How often each target runs each workload, once it is warm.")] = 10
    column: options.ColumnOption = None
    raw: options.RawOption = False
    threads: Annotated[list[str] | None, Option(metavar="N,N…", help="Thread counts to try on the CPU.")] = None
    concurrency: Annotated[
        list[str] | None, Option(metavar="N,N…", help="Numbers of simultaneous requests to try. Default: 1.")
    ] = None
    pause_s: Annotated[
        float, Option("--pause", metavar="SECONDS", help="Let the machine rest before each timed step.")
    ] = 0
    baseline: Annotated[Path | None, Option(metavar="FILE", help=_BASELINE_HELP)] = None
    tolerance: Annotated[
        float | None, Option(metavar="PERCENT", help="How much slower than the baseline still passes. Default: 5.")
    ] = None


def bench(
    *,
    targets: Annotated[
        list[str] | None, Option("--model", "-m", metavar="TARGET", help="A target to time. Repeatable.")
    ] = None,
    workloads: Annotated[list[str] | None, Option("--workload", "-w", metavar="NAME", help=_WORKLOAD_HELP)] = None,
    prompts: Annotated[Path | None, Option(metavar="FILE", help="Time your own prompts, as one more workload.")] = None,
    timing: BenchOptions,
    output: Annotated[list[Path] | None, Option("--output", "-o", metavar="FILE", help=_OUTPUT_HELP)] = None,
    as_json: AsJson = False,
    sampling: options.SamplingOptions,
    engine: EngineWithFlags,
) -> None:
    """Find which target is faster, by timing each many times and in turns.

    Replies are greedy, as long as the workload says, and without speculative decoding, unless flags say otherwise.
    Exits with 3 if a figure has regressed from the baseline, and with 1 if a target did not finish.
    """
    from tokenpace.engine.studies.bench.workloads import names_a_workload

    if timing.tolerance is not None and not timing.baseline:
        raise InputError("--tolerance applies to a --baseline. Name one, or leave it out.")
    presets, names = engine.presets.load(), workloads or []
    files = [name for name in names if not names_a_workload(name, presets) and os.path.isfile(name)]  # noqa: PTH113
    if len(files) + bool(prompts) > 1:
        raise InputError("A benchmark takes one prompt file. Join them, or run it once for each.")
    file = Path(files[0]) if files else prompts
    check_outputs(output, file, runs=True)
    own = {"targets": targets or [DEFAULT_MODEL], "workloads": [name for name in names if name not in files]}
    request = tokenpace.Benchmark(file=file, settings=sampling.settings(engine), **own, **timing.fields())
    study = engine.studies.start(request)
    show_study(engine, study, as_json, output, json_of=lambda result: result.results)
    finish(study)


def quality(
    *,
    target: options.TargetOption = DEFAULT_MODEL,
    reference: Annotated[str | None, Option(metavar="TARGET", help=_REFERENCE_HELP)] = None,
    prompts: Annotated[Path | None, Option(metavar="FILE", help=_PROMPTS_HELP)] = None,
    column: options.ColumnOption = None,
    raw: options.RawOption = False,
    max_tokens: Annotated[int, Option(help="The longest reply to one of your prompts, in tokens.")] = 128,
    output: ReportOption = None,
    as_json: AsJson = False,
    prompting: PromptOptions,
    engine: EngineWithFlags,
) -> None:
    """Find what a lower precision loses, and whether to use it."""
    check_outputs(output, prompts)
    own = read_flags(target=target, reference=reference, file=prompts, column=column, raw=raw, max_tokens=max_tokens)
    study = engine.studies.start(tokenpace.QualityRequest(**own, **prompting.fields()))
    show_study(engine, study, as_json, output)
    finish(study)


@dataclass
class AdviceOptions(Flags):
    max_memory: options.MaxMemoryOption = None
    max_ttft_s: Annotated[str | None, Option("--max-ttft", metavar="SECONDS", help=_TTFT_HELP)] = None
    max_kl: Annotated[float | None, Option(help=_KL_HELP)] = None
    prompt_tokens: Annotated[int | None, Option(help="How long your prompts are, in tokens. Default: 128.")] = None
    reply_tokens: Annotated[int, Option(help="How long your replies are, in tokens.")] = 64
    users: Annotated[int, Option(help="How many people ask at the same time.")] = 1
    every_option: Annotated[
        bool, Option("--all", help="Measure every option in full, even those that are far too slow.")
    ] = False
    repeats: Annotated[int, Option(help="How often each option is timed.")] = 5
    fresh: options.FreshOption = False


def advise(
    *,
    models: Annotated[list[str], Argument(metavar="MODEL…", help=_MODELS_HELP)],
    search: AdviceOptions,
    prompt_file: Annotated[
        Path | None, Option("--prompts", metavar="FILE", help="Measure on your own prompts. Default: built-in texts.")
    ] = None,
    threads: Annotated[str | None, Option(metavar="N,N…", help=_THREADS_HELP)] = None,
    plan: Annotated[bool, Option("--plan", help="Only list the options, with the time and disk they need.")] = False,
    cases: Annotated[
        Path | None, Option(metavar="FILE", help="Also check answers on these cases, as eval does, and go by that.")
    ] = None,
    tasks: Annotated[bool, Option("--tasks", help="Also check answers on the built-in tasks, and go by that.")] = False,
    task: options.CaseOptions,
    system: options.SystemOption = None,
    json_schema: options.SchemaOption = None,
    script: Annotated[
        Path | None, Option(metavar="FILE", help="Write a Python script that runs the recommended option by itself.")
    ] = None,
    export: Annotated[
        Path | None, Option(metavar="FOLDER", help="Copy the recommended option's converted files to this folder.")
    ] = None,
    output: ReportOption = None,
    as_json: AsJson = False,
    engine: EngineWithFlags,
) -> None:
    """Find the best runtime, precision and thread count for some models on this machine.

    Exits with 3 if no option fits your limits, and with 1 if the measurements did not finish.
    """
    from tokenpace.engine.models.inventory import check_destination
    from tokenpace.ui.report.advice import plan_table

    if cases and tasks:
        raise InputError("Give either --cases or --tasks.")
    fields, of_cases = search.fields(), task.fields() | read_flags(system=system)
    if prompt_file or not cases:  # --column and --raw are then about the prompts
        fields |= {name: of_cases.pop(name) for name in ("column", "raw") if name in of_cases}
    fields |= {"threads": ()} if threads == "none" else read_flags(threads=threads)
    if cases:
        settings = tokenpace.Settings(**read_flags(json_schema=json_schema))
        fields["evaluation"] = tokenpace.EvalRequest(file=cases, settings=settings, **of_cases | {"raw": task.raw})
    elif json_schema or any(of_cases.values()):
        raise InputError("A prompt, a check, a system prompt, tools and a schema apply to --cases. Name a file.")
    elif tasks:
        fields["evaluation"] = tokenpace.EvalRequest()
    request = tokenpace.AdviceRequest(models=models, file=prompt_file, **fields)
    check_outputs(output, cases, prompt_file)
    if export:
        check_destination(export)
    if script and script.is_dir():
        raise InputError(f"{script} is a folder. Name a file, such as run_model.py.", field="script")
    advice = engine.plan_advice(request)
    print_section(plan_table(advice, palette_of(engine)), aside=as_json or not plan)
    if plan:
        return print_json(advice) if as_json else None
    study = engine.studies.start(request)
    advice = show_study(engine, study, as_json, output)
    if advice.best_of_each:
        say("To check answers too, add --cases FILE, or --tasks for a small built-in set.")
    _hand_over(engine, advice, script, export)
    finish(study)


def _hand_over(
    engine: "tokenpace.Engine", advice: "tokenpace.Advice", script: Path | None, export: Path | None
) -> None:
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
        wait_for(engine.models.export(advice.recommended, export))
        say(f"Wrote {export}")
    elif export:
        say("Nothing was exported: its backend runs the model's own files, so there is no converted folder.")
