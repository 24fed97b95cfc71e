"""`tokenpace generate`"""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from tokenpace.engine.core.target import DEFAULT_MODEL, Target
from tokenpace.engine.core.units import format_seconds
from tokenpace.ui.cli.options import (
    AsJson,
    EngineOptions,
    ImageOption,
    PromptOptions,
    RawOption,
    SamplingOptions,
    TargetOption,
    with_groups,
)
from tokenpace.ui.cli.output import (
    ReplyPrinter,
    Status,
    cancel_on_interrupt,
    in_command_words,
    print_json,
    print_notices,
    print_reply,
    say,
)
from tokenpace.ui.cli.stdin import read_prompt
from tokenpace.ui.wording import common as wording

if TYPE_CHECKING:
    from tokenpace.engine.core.run import Run
    from tokenpace.engine.core.stream import Stream


@with_groups
def generate(
    prompting: PromptOptions,
    sampling: SamplingOptions,
    options: EngineOptions,
    prompt: Annotated[str, typer.Argument(help="What to ask. - reads it from standard input.")],
    model: TargetOption = DEFAULT_MODEL,
    raw: RawOption = False,
    as_json: AsJson = False,
    image: ImageOption = None,
    file: Annotated[
        list[str] | None,
        typer.Option("--file", metavar="FILE", help="A text, code, PDF or Word file to read first. Repeatable."),
    ] = None,
) -> None:
    """Ask one question, and print the reply as it is written."""
    from tokenpace.engine.core.attachments import Attachment
    from tokenpace.engine.core.images import Image
    from tokenpace.engine.core.request import Request

    asked = {"prompt": read_prompt(prompt), "images": [Image(path) for path in image or ()], "raw": raw}
    asked["files"] = files = [Attachment.from_path(path) for path in file or ()]
    with options.open() as engine:
        request = Request(target=model, settings=sampling.settings(engine), **asked, **prompting.fields())
        # What a server streams can turn out to be its thought, which must not stay in a piped answer.
        live = not as_json and (sys.stdout.isatty() or not Target.parse(model).remote)
        run = _show(engine.stream(request), echo=live)
    if as_json:
        print_json(run)
    else:
        print_reply("\n" if live else f"{run.text}\n")
        figures = wording.figures(run.ttft_s, run.decode_tps, run.completion_tokens)
        figures += wording.pictures(run)
        if run.confidence is not None:
            figures.append(f"{min(run.confidence, 0.99):.0%} sure")
        if run.reasoning_tokens:
            figures.append(f"{run.reasoning_tokens:,} of thought, answer after {format_seconds(run.answer_ttft_s)}")
        say(
            " · ".join(
                [run.target, *figures, wording.ENDINGS[run.finish_reason], *wording.marks(run), *wording.shortcuts(run)]
            )
        )
    if run.chosen_because:
        say(f"Why this target: {run.chosen_because}")
    print_notices([*(warning for each in files for warning in each.warnings), *run.warnings])
    if run.error:
        say(f"Error: {in_command_words(run.error)}")
    if run.finish_reason in ("error", "cancelled"):
        raise typer.Exit(1)


def _show(stream: "Stream", echo: bool) -> "Run":
    from tokenpace.engine.core.events import Delta, Finished, Progress, Started

    printer = ReplyPrinter()
    with stream, Status() as status, cancel_on_interrupt(stream.cancel):
        for event in stream:
            match event:
                case Progress():
                    status.show(event.message, event.fraction)
                case Started():
                    status.clear()
                case Delta() if echo:
                    printer.show(event)
                case Finished():
                    run = event.run
    return run
