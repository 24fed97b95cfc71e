"""`tokenpace compare`"""

from typing import TYPE_CHECKING, Annotated

import typer

from tokenpace.engine.core.errors import InputError, TokenpaceError
from tokenpace.ui.cli.options import (
    AsJson,
    EngineOptions,
    ImageOption,
    PromptOptions,
    RawOption,
    SamplingOptions,
    with_groups,
)
from tokenpace.ui.cli.output import (
    ReplyPrinter,
    Status,
    cancel_on_interrupt,
    in_command_words,
    print_json,
    print_table,
    print_text,
    say,
)
from tokenpace.ui.cli.stdin import read_prompt
from tokenpace.ui.wording import common as wording
from tokenpace.ui.wording.common import LETTERS

if TYPE_CHECKING:
    from tokenpace.engine.core.run import Run
    from tokenpace.engine.core.stream import Stream


@with_groups
def compare(
    prompting: PromptOptions,
    sampling: SamplingOptions,
    options: EngineOptions,
    prompt: Annotated[str, typer.Argument(help="What to ask. - reads it from standard input.")],
    model: Annotated[
        list[str], typer.Option("--model", "-m", metavar="TARGET", help="A target to ask. Give two to four.")
    ],
    raw: RawOption = False,
    together: Annotated[
        bool, typer.Option("--together", help="Run the targets at the same time, which slows each of them down.")
    ] = False,
    as_json: AsJson = False,
    image: ImageOption = None,
) -> None:
    """Send one prompt to several targets, and compare their replies and their speed."""
    from tokenpace.engine.core.images import Image
    from tokenpace.engine.core.request import Request

    with options.open() as engine:
        shared = {
            "prompt": read_prompt(prompt),
            "images": [Image(path) for path in image or ()],
            "raw": raw,
            "settings": sampling.settings(engine),
            **prompting.fields(),
        }
        stream = engine.compare([Request(target=target, **shared) for target in model], together=together)
        runs, errors, partings = _follow(stream, model, live=not (as_json or together))
    if as_json:
        print_json(list(runs.values()))
    else:
        for index, run in runs.items() if together else ():
            print_text(f"{LETTERS[index]}: {run.target}\n{run.text}\n\n")
        rows = [[f"{LETTERS[index]}: {run.target}", *wording.comparison_row(run)] for index, run in runs.items()]
        print_table(wording.COMPARISON_COLUMNS, rows)
    for parting in partings:
        say(parting) if as_json else print_text(f"{parting}\n")
    for index, run in runs.items():
        for message in filter(None, [*run.warnings, run.error]):
            say(f"{LETTERS[index]}: {in_command_words(message)}")
    if errors or any(run.finish_reason in ("error", "cancelled") for run in runs.values()):
        raise typer.Exit(2 if errors and all(isinstance(error, InputError) for error in errors) else 1)


def _follow(
    stream: "Stream", targets: list[str], live: bool
) -> tuple[dict[int, "Run"], list[TokenpaceError], list[str]]:
    from tokenpace.engine.core.errors import Cancelled
    from tokenpace.engine.core.events import Delta, Finished, Parted, Progress, Refused, Started

    runs, errors, partings = {}, [], []
    printer = ReplyPrinter()
    with stream, Status() as status, cancel_on_interrupt(stream.cancel):
        try:
            for event in stream:
                letter = LETTERS[event.index]
                match event:
                    case Progress():
                        status.show(f"{letter}: {event.message}", event.fraction)
                    case Started():
                        status.clear()
                        print_text(f"{letter}: {event.target}\n" if live else "")
                    case Delta() if live:
                        printer.show(event)
                    case Finished():
                        runs[event.index] = event.run
                        print_text("\n\n" if live else "")
                    case Refused():
                        errors.append(event.error)
                        say(f"Error in {letter}, {targets[event.index]}: {in_command_words(event.error)}")
                    case Parted():
                        partings.append(wording.parting(event, LETTERS))
        except Cancelled as error:  # the columns that did run are still shown
            errors.append(error)
    return dict(sorted(runs.items())), errors, partings
