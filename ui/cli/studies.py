"""List, resume and delete stored comparisons, batches, measurements and evaluations."""

import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer import Argument, Option

import tokenpace
from tokenpace.engine.core.errors import InputError
from tokenpace.ui.cli.evaluate import ask_for_votes
from tokenpace.ui.cli.history import TABLE_ROWS, confirm_deletion, whole_id
from tokenpace.ui.cli.options import AsJson, EngineWithFlags, PlainEngine, ReportOption, YesOption
from tokenpace.ui.cli.output import follow_study, print_json, print_table, say
from tokenpace.ui.cli.results import check_outputs, finish, show_study

StudyId = Annotated[str, Argument(metavar="ID", help="The study's id, or the start of it as `studies list` shows it.")]


def list_(
    engine: PlainEngine,
    kind: Annotated[list[str] | None, Option(help="List only this kind, such as batch or bench. Repeatable.")] = None,
    limit: Annotated[int, Option(help="How many of the newest to list.")] = TABLE_ROWS,
    as_json: AsJson = False,
) -> None:
    """List the stored studies, newest first."""
    if unknown := set(kind or ()) - set(engine.studies.kinds):
        raise InputError(f"There is no kind {min(unknown)!r}. Choose from {', '.join(engine.studies.kinds)}.")
    statuses = engine.studies.list(kind or (), limit=limit)
    if as_json:
        print_json([_fields(status) for status in statuses])
    elif statuses:
        _print_statuses(statuses)
    else:
        say("There are none. A comparison, batch, measurement or evaluation is kept here once it starts.")


def show(engine: PlainEngine, study_id: StudyId) -> None:
    """Print a study as JSON: how it stands, its request and its result so far."""
    print_json(_whole(engine.studies.open(_named(engine, study_id))))


def watch(engine: PlainEngine, study_id: StudyId, as_json: AsJson = False) -> None:
    """Follow a study that the page or another command runs. Ctrl-C leaves it running."""
    _follow(engine.studies.open(_named(engine, study_id)), as_json, stoppable=False)


def resume(study_id: StudyId, engine: EngineWithFlags, as_json: AsJson = False) -> None:
    """Go on with a study that was stopped, interrupted or failed, and print its report."""
    from tokenpace.ui.report.files import REPORTS

    study = engine.studies.resume(_named(engine, study_id))
    if study.kind not in REPORTS:
        return _follow(study, as_json, stoppable=True)
    show_study(engine, study, as_json, json_of=lambda result: _whole(study) | {"result": result})
    finish(study)


def vote(engine: PlainEngine, study_id: StudyId, output: ReportOption = None, as_json: AsJson = False) -> None:
    """Mark the good replies of an evaluation of free text, without seeing whose they are, and print its verdict."""
    check_outputs(output)
    study_id = _named(engine, study_id)
    ask_for_votes(engine, study_id)
    study = engine.studies.open(study_id)
    show_study(engine, study, as_json, output)
    finish(study)


def cancel(engine: PlainEngine, study_id: StudyId) -> None:
    """Stop a study that the page or another command runs. It keeps what it has."""
    if (study := engine.studies.open(_named(engine, study_id))).done:
        raise InputError("This study is not running.")
    study.cancel()
    *_, last = study.watch()
    _print_statuses([last])


def delete(
    engine: PlainEngine,
    ids: Annotated[
        list[str] | None, Argument(help="The studies' ids, or their starts as `studies list` shows them.")
    ] = None,
    everything: Annotated[bool, Option("--all", help="Delete all your own studies.")] = False,
    visitors: Annotated[
        bool, Option("--visitors", help="Delete the ended studies of all visitors to a public server.")
    ] = False,
    yes: YesOption = False,
) -> None:
    """Delete studies, with the files that the page keeps for them, after asking. Their runs stay in the history."""
    if bool(ids) + everything + visitors != 1:
        raise InputError("Say which studies to delete: give either ids, --all or --visitors.")
    studies = engine.studies
    doomed = {status.id for status in studies.list(limit=sys.maxsize)} if everything else set()
    doomed |= {_named(engine, start) for start in ids or ()}
    if not yes and (doomed or visitors):
        which = "every study of every visitor" if visitors else _studies(len(doomed))
        confirm_deletion(f"Delete {which} for good?")
    for study_id in doomed:
        studies.delete(study_id)
    say(f"Deleted {_studies(studies.trim_visitors(0) if visitors else len(doomed))}.")


def _studies(number: int) -> str:
    return "1 study" if number == 1 else f"{number:,} studies"


def _named(engine: "tokenpace.Engine", start: str) -> str:
    return whole_id(start, [status.id for status in engine.studies.list(limit=sys.maxsize)], "studies")


def _follow(study: "tokenpace.Study[Any]", as_json: bool, stoppable: bool) -> None:
    follow_study(study, stoppable)
    status = study.status
    if as_json:
        print_json(_whole(study))
    else:
        _print_statuses([status])
    if status.failure:
        raise status.failure
    if status.resumable:
        raise typer.Exit(1)


def _print_statuses(statuses: Sequence["tokenpace.StudyStatus"]) -> None:
    rows = (
        [f"{each.created_at.astimezone():%Y-%m-%d %H:%M}", each.kind, each.title, each.state, each.outcome, each.id[:8]]
        for each in statuses
    )
    print_table(("Started", "Kind", "Title", "State", "Result", "Id"), rows)


def _fields(status: "tokenpace.StudyStatus") -> dict[str, Any]:
    named = {name: getattr(status, name) for name in ("id", "kind", "title", "state", "outcome", "error")}
    return named | {"created_at": status.created_at.isoformat(), "updated_at": status.updated_at.isoformat()}


def _whole(study: "tokenpace.Study[Any]") -> dict[str, Any]:
    return _fields(study.status) | {"request": study.request, "result": study.latest}
