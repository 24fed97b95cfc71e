"""`tokenpace batch`"""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from tokenpace.engine.core.errors import InputError, StorageError, TokenpaceError
from tokenpace.engine.core.target import DEFAULT_MODEL
from tokenpace.ui.cli.options import AsJson, EngineOptions, PromptOptions, SamplingOptions, TargetOption, with_groups
from tokenpace.ui.cli.output import follow_task, print_json, print_table, say
from tokenpace.ui.cli.stdin import standard_input_as_file
from tokenpace.ui.wording import common as wording
from tokenpace.ui.wording import remote as remote_wording

if TYPE_CHECKING:
    from tokenpace.engine.studies.batch.results import BatchResult
    from tokenpace.engine.studies.study import Study

log = logging.getLogger(__name__)
MESSAGES_SHOWN = 10


@with_groups
def batch(
    prompting: PromptOptions,
    sampling: SamplingOptions,
    options: EngineOptions,
    file: Annotated[
        Path | None, typer.Argument(help="Text, JSONL, CSV, .xlsx or Parquet; - reads standard input.")
    ] = None,
    model: TargetOption = DEFAULT_MODEL,
    prompt: Annotated[
        list[str] | None, Option("--prompt", "-p", help="A prompt, instead of a file. Repeatable.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="JSONL, or CSV by extension. Default: FILE.output.jsonl.")
    ] = None,
    batch_size: Annotated[int, Option(help="Prompts decoded together.")] = 8,
    concurrency: Annotated[
        list[str] | None,
        Option(metavar="N[,N…]", help="Requests at once on a remote target. Several share out the prompts."),
    ] = None,
    samples: Annotated[int | None, Option(help="Results per prompt. Default: 1, or 10 with no prompt.")] = None,
    chat: Annotated[bool, Option("--chat", help="Apply the chat template.")] = False,
    raw: Annotated[bool, Option("--raw", help="Continue prompts as raw text, which is the default.")] = False,
    resume: Annotated[bool, Option("--resume", help="Go on where the output file ends.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the output file.")] = False,
    file_format: Annotated[
        str | None, Option("--format", help="text, jsonl, csv, xlsx or parquet. Default: by extension.")
    ] = None,
    column: Annotated[str | None, Option(help="The column or JSON key that holds the prompts.")] = None,
    brief: Annotated[
        bool, Option("--brief", help="In a CSV, the input's columns and the reply, with no details.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Complete many prompts, or sample from no prompt.

    FILE is text with a prompt on each line, JSONL, CSV (each also as .gz), .xlsx or Parquet; - reads standard input.
    """
    from tokenpace.engine.studies.batch.spec import Batch

    if raw and chat:
        raise InputError("Choose either --raw or --chat.")
    again = "--resume instead of --overwrite" if overwrite else "--resume"
    from_stdin = str(file) == "-"
    stem = "prompts" if prompt or from_stdin else file or "samples"
    with ExitStack() as stack, options.open() as engine:
        spec = Batch(
            target=model,
            file=stack.enter_context(standard_input_as_file()) if from_stdin else file,
            prompts=prompt or None,
            format=file_format,
            column=column,
            output=output or Path(f"{stem}.output.{'csv' if brief else 'jsonl'}"),
            resume=resume,
            overwrite=overwrite,
            batch_size=batch_size,
            concurrency=" ".join(concurrency or ()),
            samples=samples,
            chat=chat,
            raw=raw,
            brief=brief,
            settings=sampling.settings(engine),
            **prompting.fields(),
        )
        study = engine.studies.start(spec)
        result = _follow(study, again)
    if as_json:
        print_json({name: value for name, value in vars(result).items() if name != "records"})
    else:
        print(f"{wording.batch_summary(result)} → {result.output}")
        if result.by_concurrency:
            print()
            print_table(remote_wording.CONCURRENCY_COLUMNS, map(remote_wording.concurrency_row, result.by_concurrency))
            print(remote_wording.CONCURRENCY_KEY)
    if result.cancelled:
        say(f"Stopped. Run the same command with {again} to go on." if result.done else "Stopped before any result.")
    if result.cancelled or result.failed == result.total:
        raise typer.Exit(1)


def _follow(study: "Study[BatchResult]", again: str) -> "BatchResult":
    said = list(study.latest.warnings) if study.latest else []
    for warning in said:
        say(f"Warning: {warning}")
    try:
        result = follow_task(study)
    except TokenpaceError:
        if (so_far := study.latest) and so_far.done > so_far.resumed:
            say(f"{so_far.done:,} of {so_far.total:,} are in {so_far.output}. To go on, run this with {again}.")
        raise
    for warning in result.warnings[len(said) :]:
        say(f"Warning: {warning}")
    marks = ("failed", "noted")
    try:
        for (item,) in study.items.page(0, MESSAGES_SHOWN, marks=marks):
            say(f"Result {item.row + 1}: {item.content['message']}")
        if (more := study.items.count(marks=marks) - MESSAGES_SHOWN) > 0:
            say(f"{more:,} more results have a message in {result.output}.")
    except StorageError:
        log.info("The batch's messages could not be read back", exc_info=True)
        say(f"Warning: The database cannot be used, so any messages are only in {result.output}.")
    return result
