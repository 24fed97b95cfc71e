"""`tokenpace batch`"""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from tokenpace.engine.core.errors import InputError, StorageError, TokenpaceError
from tokenpace.engine.core.target import DEFAULT_MODEL
from tokenpace.ui.cli.options import (
    AsJson,
    ColumnOption,
    EngineOptions,
    PromptOptions,
    RawOption,
    SamplingOptions,
    TargetOption,
    ToolsOption,
    read_template,
    with_groups,
)
from tokenpace.ui.cli.output import say
from tokenpace.ui.cli.results import show_study
from tokenpace.ui.cli.stdin import read_saved_text, standard_input_as_file

if TYPE_CHECKING:
    from tokenpace.engine.studies.study import Study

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


@with_groups
def batch(
    *,
    file: Annotated[Path | None, Argument(help=_FILE_HELP)] = None,
    model: TargetOption = DEFAULT_MODEL,
    prompt: Annotated[list[str] | None, Option("--prompt", "-p", help=_PROMPT_HELP)] = None,
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help=_OUTPUT_HELP)] = None,
    brief: Annotated[bool, Option("--brief", help="Give a .csv output only the columns that .xlsx has.")] = False,
    resume: Annotated[bool, Option("--resume", help=_RESUME_HELP)] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing output.")] = False,
    column: ColumnOption = None,
    file_format: Annotated[
        str | None,
        Option("--format", help="How to read FILE: text, jsonl, csv, xlsx or parquet. Default: by its name."),
    ] = None,
    batch_size: Annotated[int, Option(help="How many prompts a local model answers at once.")] = 8,
    concurrency: Annotated[list[str] | None, Option(metavar="N,N…", help=_CONCURRENCY_HELP)] = None,
    samples: Annotated[int | None, Option(help="Replies to each prompt. Default: 1, or 10 with no prompt.")] = None,
    chat: Annotated[
        bool, Option("--chat", help="Use a chat template. That is the default for a model that has one.")
    ] = False,
    raw: RawOption = False,
    tools: ToolsOption = None,
    as_json: AsJson = False,
    prompting: PromptOptions,
    sampling: SamplingOptions,
    options: EngineOptions,
) -> None:
    """Answer many prompts, and write the replies to a spreadsheet or a JSONL file.

    With no FILE and no prompt, the model writes freely. Exits with 1 if a row failed or the batch was stopped.
    """
    from tokenpace.engine.studies.batch.records import Batch

    if raw and chat:
        raise InputError("Choose either --raw or --chat.")
    if file and prompt and prompt[1:]:
        raise InputError("A batch takes one template. To compare several, use `tokenpace eval`.", field="prompt")
    from_stdin, again = str(file) == "-", "--resume instead of --overwrite" if overwrite else "--resume"
    stem = "prompts" if from_stdin else file or ("prompts" if prompt else "samples")
    given: dict[str, Any] = {"chat": chat, "tools": tools and read_saved_text(tools)}
    given |= {"prompt_template": prompt and read_template(prompt[0])} if file else {"prompts": prompt}
    with ExitStack() as stack, options.open() as engine:
        request = Batch(
            target=model,
            file=stack.enter_context(standard_input_as_file()) if from_stdin else file,
            format=file_format,
            column=column,
            output=output or Path(f"{stem}.output.{'csv' if brief else 'jsonl'}"),
            resume=resume,
            overwrite=overwrite,
            batch_size=batch_size,
            concurrency=" ".join(concurrency or ()),
            samples=samples,
            raw=raw,
            brief=brief,
            settings=sampling.settings(engine),
            **{name: value for name, value in given.items() if value},
            **prompting.fields(),
        )
        study = engine.studies.start(request)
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


def _say_messages(study: "Study[Any]") -> None:
    """Says the first failures and the first warnings. Each kind has room of its own, so no failure is crowded out."""
    try:
        for mark, words in (("failed", "failed"), ("noted", "have a warning")):
            for (item,) in study.items.page(0, MESSAGES_SHOWN, marks=[mark]):
                say(f"Result {item.row + 1}: {item.content['message']}")
            if (more := study.items.count(marks=[mark]) - MESSAGES_SHOWN) > 0:
                say(f"{more:,} more results {words}: the output has their messages.")
    except StorageError:
        log.info("The batch's messages could not be read back", exc_info=True)
        say("Warning: The database cannot be used, so any messages are only in the output.")
