"""The `tokenpace` command. Commands import the engine when they run, so that --help is instant."""

import gc
import io
import logging
import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import click
import typer
from typer.core import TyperArgument, TyperCommand

import tokenpace
from tokenpace.engine.core.errors import InputError, NotInstalled, TokenpaceError
from tokenpace.ui.cli import batch, evaluate, generate, history, machine, measure, models, space, studies, tasks
from tokenpace.ui.cli.options import for_typer
from tokenpace.ui.cli.output import in_command_words, print_text, say, use_flags_of

log = logging.getLogger(__name__)


class Command(TyperCommand):
    """A command that refuses a single-value flag that is given twice, since Click would keep only the last."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # Typer sets an argument's help before it calls Click's constructor, which clears it from Click 8.5 on.
        for argument in self.params:
            if isinstance(argument, TyperArgument):
                argument.help = self.callback.__annotations__[argument.name].__metadata__[0].help

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        use_flags_of(self)
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for flag, times in Counter(given).items():
            if times > 1 and isinstance(flag, click.Option) and not (flag.multiple or flag.is_flag):
                advice = "Run the command once for each, or use compare or bench" if "-m" in flag.opts else "Keep one"
                raise click.UsageError(f"{flag.opts[0]} takes one value here, and was given {times}. {advice}.", ctx)
        return super().parse_args(ctx, args)


def _add(group: typer.Typer, *commands: Callable[..., None]) -> typer.Typer:
    """Adds commands to a group under their functions' names: `list_` becomes `list`."""
    for command in commands:
        group.command(command.__name__.rstrip("_"), cls=Command)(for_typer(command))
    return group


app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
_add(app, machine.serve, generate.generate, batch.batch, generate.compare)
_add(app, measure.quality, measure.bench, measure.advise, evaluate.eval_, evaluate.tune)
_add(app, machine.servers, machine.install, machine.doctor)
_GROUPS: dict[ModuleType, list[Any]] = {
    tasks: [tasks.list_, tasks.show, tasks.export, tasks.import_, tasks.delete],
    models: [models.list_, models.check, models.convert, models.remove, models.export],
    history: [history.list_, history.summary, history.export, history.import_, history.delete],
    studies: [studies.list_, studies.show, studies.watch, studies.resume, studies.vote, studies.cancel, studies.delete],
    space: [space.create],
}
"""Each of these modules is a group of commands, and its docstring is that group's help."""
for module, commands in _GROUPS.items():
    group = typer.Typer(help=module.__doc__, no_args_is_help=True, rich_markup_mode=None)
    app.add_typer(_add(group, *commands), name=module.__name__.rpartition(".")[2])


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
        if not machine.offer_install(error):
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


def start(root: Path) -> None:
    """Runs `tokenpace serve` for app.py, set up for a Hugging Face Space if it runs on one."""
    from tokenpace.engine.core.environment import environment

    variables = environment()
    if not variables.on_a_space:
        return main(["serve", *sys.argv[1:]])
    for variable, name in (("TOKENPACE_CONFIG", "config.toml"), ("TOKENPACE_SUPPLIED", "supplied")):
        if (root / name).exists():
            os.environ.setdefault(variable, str(root / name))
    if variables.zero_gpu:
        import spaces  # noqa: F401 (it must come before anything else that uses torch)
    host, port = variables.space_host, variables.space_port
    main(["serve", "--host", host, "--port", port, "--no-browser", *sys.argv[1:]])


def _exit(status: int | str | None) -> None:
    """Exits without waiting for a model that a stopped command left loading. Everything is saved by then."""
    stream = sys.modules.get("tokenpace.engine.core.stream")  # importing it would slow --help down
    if stream and stream.has_abandoned_threads():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status if isinstance(status, int) else int(status is not None))
    sys.exit(status)
