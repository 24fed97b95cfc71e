"""What is done with a command line before its command runs."""

from collections import Counter
from typing import Any

import click
from typer.core import TyperArgument, TyperGroup

from tokenpace.ui.cli.output import use_flags_of


class Commands(TyperGroup):
    """The top command. It refuses a flag with one value that is given twice, since only the last would count."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        _restore_argument_help(self)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if name and command:
            _enter(name, command, ctx, rest)
        return name, command, rest


def _restore_argument_help(command: click.Command) -> None:
    """Typer sets an argument's help before it calls Click's constructor, which clears it from Click 8.5 on."""
    for argument in command.params:
        if isinstance(argument, TyperArgument) and command.callback:
            declared = getattr(command.callback.__annotations__[argument.name], "__metadata__", ())
            argument.help = next((each.help for each in declared), None)
    for inner in getattr(command, "commands", {}).values():
        _restore_argument_help(inner)


def _enter(name: str, command: click.Command, parent: click.Context, arguments: list[str]) -> None:
    use_flags_of(command)
    context = click.Context(command, parent, name)
    _, rest, given = command.make_parser(context).parse_args(list(arguments))
    for flag, times in Counter(given).items():
        if times > 1 and isinstance(flag, click.Option) and not (flag.multiple or flag.is_flag):
            advice = "Run the command once for each, or use compare or bench" if "-m" in flag.opts else "Keep one"
            raise click.UsageError(f"{flag.opts[0]} takes one value here, and was given {times}. {advice}.", context)
    if isinstance(command, click.Group) and rest and (inner := command.get_command(context, rest[0])):
        _enter(rest[0], inner, context, rest[1:])
