"""`tokenpace bench`"""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.target import DEFAULT_MODEL
from tokenpace.ui.cli.options import (
    AsJson,
    ColumnOption,
    EngineOptions,
    PromptOptions,
    RawOption,
    SamplingOptions,
    with_groups,
)
from tokenpace.ui.cli.results import check_outputs, finish, show_study
from tokenpace.ui.wording.typed import read_typed

_WORKLOAD_HELP = (
    "What to time: chat (the default), extract, extract-json, story, edit or a preset of your own; tokens in and out, "
    "such as 512x128, or 128,512,2048x64 for several lengths; or a file of prompts. Repeatable."
)
_OUTPUT_HELP = "Write the report (.html or .md), or every run (.csv or .jsonl). Repeatable."
_BASELINE_HELP = "The --json output of an earlier benchmark. Anything that is clearly slower than there is a failure."


@with_groups
def bench(
    *,
    model: Annotated[
        list[str] | None, Option("--model", "-m", metavar="TARGET", help="A target to time. Repeatable.")
    ] = None,
    workload: Annotated[list[str] | None, Option("--workload", "-w", metavar="NAME", help=_WORKLOAD_HELP)] = None,
    repeats: Annotated[int, Option(help="How often each target runs each workload, once it is warm.")] = 10,
    prompts: Annotated[Path | None, Option(metavar="FILE", help="Time your own prompts, as one more workload.")] = None,
    column: ColumnOption = None,
    raw: RawOption = False,
    threads: Annotated[list[str] | None, Option(metavar="N,N…", help="Thread counts to try on the CPU.")] = None,
    concurrency: Annotated[
        list[str] | None, Option(metavar="N,N…", help="Numbers of simultaneous requests to try. Default: 1.")
    ] = None,
    pause: Annotated[float, Option(metavar="SECONDS", help="Let the machine rest before each timed step.")] = 0,
    output: Annotated[list[Path] | None, Option("--output", "-o", metavar="FILE", help=_OUTPUT_HELP)] = None,
    baseline: Annotated[Path | None, Option(metavar="FILE", help=_BASELINE_HELP)] = None,
    tolerance: Annotated[
        float | None, Option(metavar="PERCENT", help="How much slower than the baseline still passes. Default: 5.")
    ] = None,
    as_json: AsJson = False,
    prompting: PromptOptions,
    sampling: SamplingOptions,
    options: EngineOptions,
) -> None:
    """Find which target is faster, by timing each many times and in turns.

    Replies are greedy, as long as the workload says, and without speculative decoding, unless flags say otherwise.
    Exits with 3 if a figure has regressed from the baseline, and with 1 if a target did not finish.
    """
    from tokenpace.engine.studies.bench.records import Benchmark
    from tokenpace.engine.studies.bench.workloads import names_a_workload

    if tolerance is not None and not baseline:
        raise InputError("--tolerance applies to a --baseline. Name one, or leave it out.")
    with options.open() as engine:
        presets, names = engine.presets.load(), workload or []
        files = [name for name in names if not names_a_workload(name, presets) and os.path.isfile(name)]  # noqa: PTH113
        if len(files) + bool(prompts) > 1:
            raise InputError("A benchmark takes one prompt file. Join them, or run it once for each.")
        file = Path(files[0]) if files else prompts
        check_outputs(output or (), file, runs=True)
        request = Benchmark(
            targets=model or [DEFAULT_MODEL],
            workloads=[name for name in names if name not in files],
            file=file,
            column=column,
            raw=raw,
            repeats=repeats,
            settings=sampling.settings(engine),
            pause_s=pause,
            baseline=baseline,
            **({} if tolerance is None else {"tolerance": tolerance}),
            **read_typed(threads=",".join(threads or ()), concurrency=",".join(concurrency or ())),
            **prompting.fields(),
        )
        study = engine.studies.start(request)
        show_study(engine, study, as_json, output or (), json_of=lambda result: result.results)
        finish(study)
