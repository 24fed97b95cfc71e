"""`tokenpace generate` and `tokenpace compare`, which print replies as they are written."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import tokenpace
from tokenpace.engine.core.errors import Cancelled, InputError, TokenpaceError
from tokenpace.engine.core.target import DEFAULT_MODEL, Target
from tokenpace.engine.core.units import format_rate, format_seconds, format_size
from tokenpace.ui.cli import options, output
from tokenpace.ui.cli.options import AsJson, EngineWithFlags, PromptOptions, RawOption, SamplingOptions, TargetOption
from tokenpace.ui.cli.output import follow, in_command_words, print_json, print_reply, print_text, say
from tokenpace.ui.wording import common as wording
from tokenpace.ui.wording.common import LETTERS

PromptArgument = Annotated[str, Argument(help="What to ask. - reads it from standard input.")]


@dataclass
class QuestionOptions(PromptOptions):
    raw: RawOption = False
    images: Annotated[
        list[Path] | None, Option("--image", metavar="FILE", help="A picture to show to a vision model. Repeatable.")
    ] = None

    def with_prompt(self, prompt: str) -> dict[str, Any]:
        text = options.read_saved_text(options.input_file("-")) if prompt == "-" else prompt
        return self.fields() | {"prompt": text, "images": [tokenpace.Image(path) for path in self.images or ()]}


class ReplyPrinter:
    """Prints a reply as it comes: the answer to standard output, and the thoughts before it to standard error."""

    def __init__(self) -> None:
        self._is_thinking = False

    def show(self, delta: "tokenpace.Delta") -> None:
        if delta.reasoning:
            say(delta.reasoning if self._is_thinking else f"Thinking: {delta.reasoning}", end="")
            self._is_thinking = True
        if delta.text and self._is_thinking:
            self._is_thinking = False
            say("")
        print_reply(delta.text)


def generate(
    prompt: PromptArgument,
    question: QuestionOptions,
    sampling: SamplingOptions,
    engine: EngineWithFlags,
    target: TargetOption = DEFAULT_MODEL,
    as_json: AsJson = False,
    file: Annotated[
        list[str] | None, Option(metavar="FILE", help="A text, code, PDF or Word file to read first. Repeatable.")
    ] = None,
) -> None:
    """Ask one question, and print the reply as it is written."""
    from tokenpace import Attachment, Delta, Finished, Request

    files = [Attachment.from_path(path) for path in file or ()]
    request = Request(target=target, files=files, settings=sampling.settings(engine), **question.with_prompt(prompt))
    # A remote server's text can turn out later to be reasoning, so a piped answer is printed only at the end.
    live = not as_json and (sys.stdout.isatty() or not Target.parse(target).remote)
    printer = ReplyPrinter()
    for event in follow(engine.stream(request)):
        if isinstance(event, Delta) and live:
            printer.show(event)
        elif isinstance(event, Finished):
            run = event.run
    if as_json:
        print_json(run)
    else:
        print_reply("\n" if live else f"{run.text}\n")
        say(_summary(run))
    if run.chosen_because:
        say(f"Why this target: {run.chosen_because}")
    output.print_notices([*(warning for each in files for warning in each.warnings), *run.warnings])
    if run.error:
        say(f"Error: {in_command_words(run.error)}")
    if run.finish_reason in ("error", "cancelled"):
        raise typer.Exit(1)


def _summary(run: "tokenpace.Run") -> str:
    parts = [run.target, *wording.figures(run.ttft_s, run.decode_tps, run.completion_tokens), *wording.pictures(run)]
    if run.confidence is not None:
        parts.append(f"{min(run.confidence, 0.99):.0%} sure")
    if run.reasoning_tokens:
        parts.append(f"{run.reasoning_tokens:,} of thought, answer after {format_seconds(run.answer_ttft_s)}")
    return " · ".join([*parts, wording.ENDINGS[run.finish_reason], *wording.marks(run), *wording.shortcuts(run)])


def compare(
    prompt: PromptArgument,
    targets: Annotated[list[str], Option("--model", "-m", metavar="TARGET", help="A target to ask. Give two to four.")],
    question: QuestionOptions,
    sampling: SamplingOptions,
    engine: EngineWithFlags,
    together: Annotated[
        bool, Option("--together", help="Run the targets at the same time, which slows each of them down.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Send one prompt to several targets, and compare their replies and their speed."""
    shared = question.with_prompt(prompt) | {"settings": sampling.settings(engine)}
    stream = engine.compare([tokenpace.Request(target=target, **shared) for target in targets], together=together)
    runs, errors, partings = _follow_comparison(stream, targets, live=not (as_json or together))
    if as_json:
        print_json(list(runs.values()))
    else:
        for letter, run in runs.items() if together else ():
            print_text(f"{letter}: {run.target}\n{run.text}\n\n")
        columns = ("Target", "First token", "Prefill", "Decode", "Tokens", "Memory", "Disk", "Marks")
        output.print_table(columns, (_comparison_row(letter, run) for letter, run in runs.items()))
    for parting in partings:
        say(parting) if as_json else print_text(f"{parting}\n")
    for letter, run in runs.items():
        for message in filter(None, [*run.warnings, run.error]):
            say(f"{letter}: {in_command_words(message)}")
    if errors or any(run.finish_reason in ("error", "cancelled") for run in runs.values()):
        raise typer.Exit(2 if errors and all(isinstance(error, InputError) for error in errors) else 1)


def _follow_comparison(
    stream: "tokenpace.Stream", targets: list[str], live: bool
) -> tuple[dict[str, "tokenpace.Run"], list[TokenpaceError], list[str]]:
    """Returns the runs by their letters, the errors, and a sentence for each place where two replies diverge."""
    from tokenpace import Delta, Finished, Parted, Refused, Started

    runs, errors, partings = {}, [], []
    printer = ReplyPrinter()
    try:
        for event in follow(stream, LETTERS):
            letter = LETTERS[event.index]
            match event:
                case Started() if live:
                    print_text(f"{letter}: {event.target}\n")
                case Delta() if live:
                    printer.show(event)
                case Finished():
                    runs[letter] = event.run
                    print_text("\n\n" if live else "")
                case Refused():
                    errors.append(event.error)
                    say(f"Error in {letter}, {targets[event.index]}: {in_command_words(event.error)}")
                case Parted():
                    partings.append(wording.parting(event, LETTERS))
    except Cancelled as error:  # the columns that did run are still shown
        errors.append(error)
    return dict(sorted(runs.items())), errors, partings


def _comparison_row(letter: str, run: "tokenpace.Run") -> list[str]:
    times = [format_seconds(run.ttft_s), format_rate(run.prefill_tps), format_rate(run.decode_tps)]
    sizes = [f"{run.completion_tokens:,}", format_size(run.model_memory_bytes), format_size(run.model_disk_bytes)]
    return [f"{letter}: {run.target}", *times, *sizes, ", ".join(wording.marks_and_ending(run))]
