"""`tokenpace bench`"""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from tokenpace.engine.core.appearance import Palette
from tokenpace.engine.core.errors import InputError, StorageError
from tokenpace.engine.core.target import DEFAULT_MODEL
from tokenpace.engine.core.units import parse_counts
from tokenpace.ui.cli.options import AsJson, EngineOptions, PromptOptions, SamplingOptions, with_groups
from tokenpace.ui.cli.output import follow_task, print_json, print_table, print_text, say

if TYPE_CHECKING:
    from tokenpace.engine.engine import Engine
    from tokenpace.engine.studies.bench.results import BenchReport

log = logging.getLogger(__name__)

_WORKLOAD_HELP = (
    "extract, extract-json, story, chat (the default), edit or a preset of your own; exact lengths such as "
    "512x128, or 128,512,2048x64 for a sweep; or a prompt file. Repeatable."
)


@with_groups
def bench(
    prompting: PromptOptions,
    sampling: SamplingOptions,
    options: EngineOptions,
    model: Annotated[list[str] | None, Option("--model", "-m", metavar="TARGET", help="Repeatable.")] = None,
    workload: Annotated[list[str] | None, Option("--workload", "-w", metavar="W", help=_WORKLOAD_HELP)] = None,
    repeats: Annotated[int, Option(help="Warm runs of each target on each workload.")] = 10,
    prompts: Annotated[Path | None, Option(metavar="FILE", help="A file of your own prompts.")] = None,
    column: Annotated[str | None, Option(help="The column or JSON key that holds the prompts.")] = None,
    raw: Annotated[bool, Option("--raw", help="Send your own prompts with no chat template.")] = False,
    threads: Annotated[list[str] | None, Option(metavar="N,N…", help="Thread counts to try on the CPU.")] = None,
    concurrency: Annotated[list[str] | None, Option(metavar="N,N…", help="Requests at once, to try.")] = None,
    pause: Annotated[float, Option(metavar="SECONDS", help="Rest before each timed step.")] = 0,
    output: Annotated[
        list[Path] | None,
        Option("--output", "-o", help="Every run as .csv or .jsonl, or the report as .md or .html. Repeatable."),
    ] = None,
    baseline: Annotated[
        Path | None, Option(metavar="FILE", help="An earlier --json result. Exit with 3 if anything is clearly slower.")
    ] = None,
    tolerance: Annotated[
        float | None, Option(metavar="PERCENT", help="How much slower than --baseline is let through. Default: 5.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Time targets on workloads, repeatedly and in turns.

    Replies are greedy and as long as the workload says, and speculation is off, unless flags say otherwise.
    """
    from tokenpace.engine.studies.bench.spec import Benchmark
    from tokenpace.engine.studies.bench.workloads import names_a_workload
    from tokenpace.ui.report.bench_export import check_destination

    with options.open() as engine:
        presets, names = engine.presets.load(), workload or []
        named_files = [w for w in names if not names_a_workload(w, presets) and os.path.isfile(w)]  # noqa: PTH113
        file = Path(named_files[0]) if named_files else prompts
        if len(named_files) + bool(prompts) > 1:
            raise InputError("A benchmark takes one prompt file. Join them, or run it once for each.")
        for path in output or ():
            check_destination(path)
            if file and path.resolve() == file.resolve():
                raise InputError(f"{path} holds the prompts. Choose another name for the output.")
        spec = Benchmark(
            targets=model or [DEFAULT_MODEL],
            workloads=[name for name in names if name not in named_files],
            file=file,
            column=column,
            raw=raw,
            repeats=repeats,
            threads=parse_counts(",".join(threads or ()), "--threads"),
            concurrency=parse_counts(",".join(concurrency or ()), "--concurrency") or [1],
            settings=sampling.settings(engine),
            pause_s=pause,
            baseline=baseline,
            **({} if tolerance is None else {"tolerance": tolerance}),
            **prompting.fields(),
        )
        report = follow_task(engine.studies.start(spec))
        palette = _pages_palette(engine)
    _print(report, as_json)
    for path in output or ():
        if any(result.cold_run for result in report.results):  # else it would only replace an earlier report
            report.export(path, palette=palette)
            say(f"Wrote {path}")
    if not report.complete:
        say("Stopped. The runs that had finished are in the history.")
    for change in report.changes:
        say(str(change))
    raise typer.Exit(report.exit_status)


def _pages_palette(engine: "Engine") -> Palette | None:
    try:
        return Palette(engine.history.targets())
    except StorageError:  # each run has warned of it already
        log.info("The history cannot give the targets' colours", exc_info=True)
        return None


def _print(report: "BenchReport", as_json: bool) -> None:
    from tokenpace.ui.report.bench_tables import sections

    if as_json:
        print_json(report.results)
    for number, section in enumerate(sections(report)):
        if as_json:
            for line in () if section.rows else section.lines:
                say(line)
            continue
        print_text(f"\n{section.title}\n" if number else f"{section.title}\n")
        if section.rows:
            print_table(section.columns, section.rows)
        print_text("".join(f"{line}\n" for line in section.lines))
