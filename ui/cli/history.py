"""List, sum up, export, import and delete stored runs."""

import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import tokenpace
from tokenpace.engine.core.errors import Cancelled, InputError
from tokenpace.engine.core.units import UNKNOWN, count, format_rate, format_seconds
from tokenpace.ui.cli.options import AsJson, Flags, PlainEngine, YesOption, input_file
from tokenpace.ui.cli.output import Status, print_json, print_table, print_text, say
from tokenpace.ui.wording import history as phrases
from tokenpace.ui.wording.common import ENDINGS, with_one_unit

if TYPE_CHECKING:
    from tokenpace.engine.history.overview import RunGroup

TABLE_ROWS = 20


@dataclass
class Filters(Flags):
    target: Annotated[str | None, Option("--model", "-m", help="Only targets that contain this text.")] = None
    machine: Annotated[str | None, Option(metavar="ID", help="Only this machine: its id, or `this`.")] = None
    session: Annotated[str | None, Option(metavar="ID", help="Only this start of Tokenpace.")] = None
    kind: Annotated[str | None, Option(help="Only this kind: chat, generate, compare, batch, bench, api…")] = None
    workload: Annotated[str | None, Option(help="Only this benchmark workload.")] = None
    version: Annotated[
        str | None, Option("--library", metavar="NAME=VERSION", help="Only with this library, such as torch=2.14.")
    ] = None
    condition: Annotated[str | None, Option(help="Only warm runs, or cold, contended, cached, cancelled…")] = None
    since: Annotated[str | None, Option(metavar="DATE", help="From this local day or time, as 2026-12-31.")] = None
    until: Annotated[str | None, Option(metavar="DATE", help="Up to and including this day or time.")] = None


def list_(
    engine: PlainEngine,
    filters: Filters,
    limit: Annotated[int | None, Option(help="The newest N. Default: 20, or all with --json.")] = None,
    search: Annotated[str, Option(metavar="WORDS", help="Only runs with all these words in the prompt or reply.")] = "",
    as_json: AsJson = False,
) -> None:
    """List runs, newest first, with the start of each prompt."""
    from tokenpace.engine.history.search import search_runs

    history, limit = engine.history, TABLE_ROWS if limit is None and not as_json else limit
    matching, total = history.count(**filters.fields()), history.count()
    if search.strip():
        found = [run.id for _, run in search_runs(history.find, history.ids(**filters.fields()), search)]
        runs, matching = list(history.each(found[:limit])), len(found)
    else:
        runs = history.list(limit, **filters.fields())
    if as_json:
        return print_json(runs)
    if runs:
        rows = [_run_row(run) for run in runs]
        print_table(list(rows[0]), [list(row.values()) for row in rows])
    say(_tally(len(runs), matching, total))


def _run_row(run: "tokenpace.Run") -> dict[str, str]:
    from tokenpace.engine.history.search import prompt_start
    from tokenpace.engine.history.series import condition_of

    return {
        "When": f"{run.created_at.astimezone():%Y-%m-%d %H:%M:%S}",
        "Target": run.target,
        "First token": format_seconds(run.ttft_s),
        "Decode": format_rate(run.decode_tps),
        "Prompt tokens": f"{run.prompt_tokens:,}",
        "Reply tokens": f"{run.completion_tokens:,}",
        "Ending": ENDINGS[run.finish_reason],
        "Condition": condition_of(run) + (f", batch of {run.batch_size}" if run.batch_size > 1 else ""),
        "Kind": phrases.made_by(run),
        "Id": run.id[:8],
        "Prompt": prompt_start(run, 40),
    }


def summary(
    engine: PlainEngine,
    filters: Filters,
    by: Annotated[
        str, Option(help="Any of target, machine, workload, kind, session, date and version, with commas.")
    ] = "target,machine",
    shared: Annotated[
        bool, Option("--shared", help="Also list runs that shared the machine, in a batch or with other work.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show how fast each target is when it runs alone and in a batch, and where it became slower or faster."""
    names = list(dict.fromkeys(by.lower().replace(",", " ").split()))
    overview, total = engine.history.overview(names, shared, **filters.fields()), engine.history.count()
    if as_json:
        groups = [
            {**group.key, "condition": group.condition, "runs": group.runs}
            | {"decode_tps": group.summary("decode_tps"), "ttft_s": group.summary("ttft_s")}
            for group in overview.groups
        ]
        changes = [vars(change) | {"at": change.at.isoformat(), "slower": change.slower} for change in overview.changes]
        return print_json({"groups": groups, "changes": changes, "batches": [vars(each) for each in overview.batches]})
    if overview.groups:
        rows = ([*(g.key[name] or UNKNOWN for name in names), *_group_row(g)] for g in overview.groups)
        figures = ("Decode", "Mean, 95% interval", "First token", "Mean, 95% interval")
        print_table((*map(str.capitalize, names), "Condition", "Runs", *figures, "Mixes"), rows)
    if overview.batches:
        rows = ([each.target, each.machine or UNKNOWN, *phrases.batch_row(each)] for each in overview.batches)
        print_table(("Target", "Machine", *phrases.BATCH_COLUMNS), rows)
    if overview.left_out:
        say(f"{phrases.left_out_sentence(overview.left_out)} --shared lists them.")
    for change in overview.changes:
        print_text(f"\n{phrases.change_sentence(change, overview)}\n")
    say(_tally(overview.runs, overview.runs, total))


def _group_row(group: "RunGroup") -> list[str]:
    row = [group.condition, f"{group.runs:,}"]
    for figure in ("decode_tps", "ttft_s"):
        summary, show = group.summary(figure), phrases.FORMATS[figure]
        margin = summary.ci95 and (summary.ci95[1] - summary.ci95[0]) / 2
        mean = UNKNOWN if margin is None else with_one_unit(show, summary.mean, "±", margin)
        row += [show(summary.median), mean]
    sizes = {name: len(group.distinct(name)) for name in ("target", "machine", "workload")}
    mixed = [count(size, name) for name, size in sizes.items() if size > 1]
    lengths = group.values("prompt_tokens")
    if lengths.max() > 2 * lengths.min():
        mixed.append(f"prompts of {lengths.min():,} to {lengths.max():,} tokens")
    return [*row, ", ".join(mixed)]


def export(
    engine: PlainEngine,
    filters: Filters,
    file: Annotated[str, Argument(help="The JSONL file to write. Default: standard output.")] = "-",
    force: Annotated[bool, Option("--force", help="Replace the file if it exists.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write runs, with their prompts and replies, for `history import` on another machine."""
    if file == "-" and as_json:
        raise InputError("With --json, name a file for the runs. `history list --json` prints them as one value.")
    if file != "-" and Path(file).is_file() and not force:
        raise InputError(f"{file} exists. Name another file, or add --force to replace it.")
    written = engine.history.export(sys.stdout if file == "-" else file, **filters.fields())
    _report({"exported": written}, f"Exported {count(written, 'run')}.", as_json)


def import_(
    engine: PlainEngine,
    files: Annotated[list[str], Argument(help="From `history export` or `history list --json`; - is standard input.")],
    as_json: AsJson = False,
) -> None:
    """Merge runs into this history. Those that it already has are skipped."""
    paths = [input_file(file) for file in files]
    with Status() as status:
        status.show("Importing")
        imported = engine.history.merge(*paths)
    _report(imported, phrases.import_summary(imported), as_json)


def delete(
    engine: PlainEngine,
    filters: Filters,
    ids: Annotated[list[str] | None, Argument(help="Runs' ids, or their starts as `history list` shows them.")] = None,
    everything: Annotated[bool, Option("--all", help="Delete every run.")] = False,
    yes: YesOption = False,
    as_json: AsJson = False,
) -> None:
    """Delete the runs that match, after asking."""
    given = filters.fields()
    if not all(text.strip() for text in [*given.values(), *(ids or ())]):
        raise InputError("A filter or an id is empty, and would match every run. Fill it in or leave it out.")
    if not (given or ids or everything):
        raise InputError("Say which runs to delete: give ids, a filter such as --until 2026-12-31, or --all.")
    matching = engine.history.ids(**given)
    doomed = list({whole_id(start, matching, "history") for start in ids}) if ids else matching
    if doomed and not yes:
        confirm_deletion(phrases.deletion_question(len(doomed)))
    deleted = engine.history.delete(doomed)
    _report({"deleted": deleted}, f"Deleted {count(deleted, 'run')}." if doomed else "No run matches.", as_json)


def whole_id(start: str, ids: Collection[str], command: str) -> str:
    """Returns the one id that has the prefix `start`. `command` is the group whose `list` shows the ids."""
    found = [start] if start in ids else [each for each in ids if start and each.startswith(start)]
    if len(found) != 1:
        raise InputError(f"{start!r} starts {count(len(found), 'id')}, not one. See `tokenpace {command} list`.")
    return found[0]


def confirm_deletion(question: str) -> None:
    say(f"{question} [y/N] ", end="")
    if not (answer := sys.stdin.readline()):
        say("")
        raise InputError("There was no answer, so nothing was deleted. Add --yes to delete without being asked.")
    if answer.strip().lower() not in ("y", "yes"):
        raise Cancelled("Nothing was deleted.")


def _report(result: object, sentence: str, as_json: bool) -> None:
    if as_json:
        print_json(result)
    else:
        say(sentence)


def _tally(shown: int, matching: int, total: int) -> str:
    if not total:
        return "No runs yet. Try `tokenpace generate Hello`."
    if matching == total:
        return f"{shown:,} of {count(total, 'run')}."
    return f"{shown:,} of {count(matching, 'matching run')}; {total:,} in all."
