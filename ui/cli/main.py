"""The `tokenpace` command. Commands import the engine when they run, so that --help is instant."""

import gc
import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import tokenpace
from tokenpace.engine.core.errors import InputError, NotInstalled, TokenpaceError
from tokenpace.ui.cli import (
    advise,
    batch,
    bench,
    compare,
    doctor,
    evaluate,
    generate,
    history,
    install,
    models,
    quality,
    serve,
    servers,
    space,
    studies,
    tasks,
    tune,
)
from tokenpace.ui.cli.output import in_command_words, print_text, say
from tokenpace.ui.cli.parsing import Commands

log = logging.getLogger(__name__)

app = typer.Typer(cls=Commands, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(serve.serve)
app.command()(generate.generate)
app.command()(batch.batch)
app.command()(compare.compare)
app.command()(quality.quality)
app.command()(bench.bench)
app.command()(advise.advise)
app.command("eval")(evaluate.evaluate)
app.command()(tune.tune)
app.add_typer(tasks.app, name="tasks")
app.add_typer(models.app, name="models")
app.add_typer(history.app, name="history")
app.add_typer(studies.app, name="studies")
app.add_typer(space.app, name="space")
app.command()(servers.servers)
app.command()(install.install)
app.command()(doctor.doctor)


@app.callback(invoke_without_command=True)
def root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Log what happens, with tracebacks.")] = False,
) -> None:
    """Run open language models and time every token. With no command, serves the page."""
    if version:
        print_text(f"{tokenpace.__version__}\n")
        raise typer.Exit
    if verbose:
        from tokenpace.engine.core.environment import start_logging

        start_logging(verbose)
    if context.invoked_subcommand is None:
        app(["serve"], prog_name="tokenpace")


def _run(arguments: Sequence[str] | None) -> None:
    try:
        app(arguments, prog_name="tokenpace")
    except NotInstalled as error:
        if not install.offer_install(error):
            raise
        app(arguments, prog_name="tokenpace")


def main(arguments: Sequence[str] | None = None) -> None:
    gc.set_threshold(10_000)  # by default, collecting takes a fifth of the time of importing a backend
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", newline="\n")  # a pipe gets the text exactly, in any locale
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        _run(arguments)
    except TokenpaceError as error:
        log.info("The command failed", exc_info=True)
        say(f"Error: {in_command_words(error)}")
        _exit(2 if isinstance(error, InputError) else 1)
    except SystemExit as leaving:
        _exit(leaving.code)


def _exit(status: int | str | None) -> None:
    """Exits, without waiting for a model that a stopped command has left loading. All else is stored by then."""
    stream = sys.modules.get("tokenpace.engine.core.stream")  # importing it would slow --help down
    if stream and stream.has_abandoned_threads():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status if isinstance(status, int) else int(status is not None))
    sys.exit(status)
