"""A flag that takes one value is refused when it is given twice, since only the last would count."""

from collections import Counter

import click
from typer.core import TyperGroup


class NoRepeats(TyperGroup):
    """For the top command: it checks whichever command below it is called."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if name and command:
            _refuse_repeats(name, command, ctx, rest)
        return name, command, rest


def _refuse_repeats(name: str, command: click.Command, parent: click.Context, arguments: list[str]) -> None:
    context = click.Context(command, parent, name)
    _, rest, given = command.make_parser(context).parse_args(list(arguments))
    for flag, times in Counter(given).items():
        if times > 1 and isinstance(flag, click.Option) and not (flag.multiple or flag.is_flag):
            advice = "Run the command once for each, or use compare or bench" if "-m" in flag.opts else "Keep one"
            raise click.UsageError(f"{flag.opts[0]} takes one value here, and was given {times}. {advice}.", context)
    if isinstance(command, click.Group) and rest and (inner := command.get_command(context, rest[0])):
        _refuse_repeats(rest[0], inner, context, rest[1:])
