"""`tokenpace history`"""

from typing import Annotated

import typer

from tokenpace.engine.units import count
from tokenpace.ui import wording
from tokenpace.ui.cli.options import AsJson, EngineOptions
from tokenpace.ui.cli.output import print_json, print_table, say

app = typer.Typer(help="Stored runs.", no_args_is_help=True, rich_markup_mode=None)
TABLE_ROWS = 20


@app.command("list")
def list_runs(
    limit: Annotated[int | None, typer.Option(help="The newest N. Default: 20, or all with --json.")] = None,
    model: Annotated[str | None, typer.Option("--model", "-m", help="Only targets that contain this text.")] = None,
    as_json: AsJson = False,
) -> None:
    """Runs, newest first."""
    with EngineOptions().open() as engine:
        runs = engine.history.list(TABLE_ROWS if limit is None and not as_json else limit, model)
        total = engine.history.count()
    if as_json:
        return print_json(runs)
    if runs:
        print_table(wording.RUN_COLUMNS, map(wording.run_row, runs))
    say(f"{len(runs):,} of {count(total, 'run')}." if total else "No runs yet. Try `tokenpace generate Hello`.")
