"""`tokenpace batch`, which answers a file of prompts."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import tokenpace
from tokenpace.engine.core.errors import InputError, StorageError, TokenpaceError
from tokenpace.engine.core.target import DEFAULT_MODEL
from tokenpace.ui.cli import options
from tokenpace.ui.cli.output import say
from tokenpace.ui.cli.results import show_study

log = logging.getLogger(__name__)
MESSAGES_SHOWN = 10
_FILE_HELP = "A CSV, Excel, JSON or Parquet file, or text with a prompt on each line. - reads standard input."
_PROMPT_HELP = (
    "With a FILE, a template such as 'Label this: {{text}}', or a file that holds one. "
    "With no FILE, a prompt to answer; it can then be repeated."
)
_OUTPUT_HELP = (
    "Where the results go. .xlsx has your columns and the replies, and .jsonl or .csv every detail of each run. "
    "Default: FILE.output.jsonl."
)
_CONCURRENCY_HELP = (
    "How many requests a remote target gets at once. With several numbers, each gets a share of the rows."
)
_RESUME_HELP = "Go on with an existing output: ask the rows that failed again, and then the rest."


@dataclass
class BatchOptions(options.PromptOptions):
    target: options.TargetOption = DEFAULT_MODEL
    brief: Annotated[bool, Option("--brief", help="Give a .csv output only the columns that .xlsx has.")] = False
    resume: Annotated[bool, Option("--resume", help=_RESUME_HELP)] = False
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing output.")] = False
    column: options.ColumnOption = None
    format: Annotated[
        str | None, Option(help="How to read FILE: text, jsonl, csv, xlsx or parquet. Default: by its name.")
    ] = None
    batch_size: Annotated[int, Option(help="How many prompts a local model answers at once.")] = 8
    concurrency: Annotated[list[str] | None, Option(metavar="N,N…", help=_CONCURRENCY_HELP)] = None
    samples: Annotated[int | None, Option(help="Replies to each prompt. Default: 1, or 10 with no prompt.")] = None
    chat: Annotated[
        bool | None, Option("--chat", help="Use a chat template. That is the default for a model that has one.")
    ] = None
    raw: options.RawOption = False
    tools: options.ToolsOption = None


def batch(
    *,
    file: Annotated[Path | None, Argument(help=_FILE_HELP)] = None,
    prompts: Annotated[list[str] | None, Option("--prompt", "-p", help=_PROMPT_HELP)] = None,
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help=_OUTPUT_HELP)] = None,
    flags: BatchOptions,
    as_json: options.AsJson = False,
    sampling: options.SamplingOptions,
    engine: options.EngineWithFlags,
) -> None:
    """Answer many prompts, and write the replies to a spreadsheet or a JSONL file.

    With no FILE and no prompt, the model writes freely. Exits with 1 if a row failed or the batch was stopped.
    """
    if flags.raw and flags.chat:
        raise InputError("Choose either --raw or --chat.")
    if file and prompts and prompts[1:]:
        raise InputError("A batch takes one template. To compare several, use `tokenpace eval`.", field="prompts")
    stem = file if file and str(file) != "-" else "prompts" if file or prompts else "samples"
    fields = flags.fields() | {"output": output or Path(f"{stem}.output.{'csv' if flags.brief else 'jsonl'}")}
    if file:
        fields |= {"file": options.input_file(file), "prompt_template": prompts and options.read_template(prompts[0])}
    else:
        fields["prompts"] = prompts
    study = engine.studies.start(tokenpace.Batch(settings=sampling.settings(engine), **fields))
    again = "--resume instead of --overwrite" if flags.overwrite else "--resume"
    try:
        result = show_study(engine, study, as_json, json_of=_summary)
    except TokenpaceError:
        if (so_far := study.latest) and so_far.done > so_far.resumed:
            say(f"{so_far.done:,} of {so_far.total:,} are in {so_far.output}. To go on, run this with {again}.")
        raise
    _say_messages(study)
    say(f"The results are in {result.output}." if result.done else "There are no results.")
    if result.done and result.exit_status:
        say(f"Run the same command with {again} to ask the rows that failed or are left.")
    raise typer.Exit(result.exit_status)


def _summary(result: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(result).items() if name != "records"}


def _say_messages(study: "tokenpace.Study[Any]") -> None:
    """Prints the first failures and the first warnings, with a limit for each, so that warnings hide no failure."""
    try:
        for mark, words in (("failed", "failed"), ("noted", "have a warning")):
            for (item,) in study.items.page(0, MESSAGES_SHOWN, marks=[mark]):
                say(f"Result {item.row + 1}: {item.content['message']}")
            if (more := study.items.count(marks=[mark]) - MESSAGES_SHOWN) > 0:
                say(f"{more:,} more results {words}: the output has their messages.")
    except StorageError:
        log.info("The batch's messages could not be read back", exc_info=True)
        say("Warning: The database cannot be used, so any messages are only in the output.")
