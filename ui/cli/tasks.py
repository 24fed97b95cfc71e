"""List, inspect, move and delete saved tasks."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import tokenpace
from tokenpace.ui.cli.options import AsJson, PlainEngine, YesOption
from tokenpace.ui.cli.output import print_json, print_table, print_text, say

if TYPE_CHECKING:
    from tokenpace.engine.tasks.task import SavedTask

TaskArgument = Annotated[str, Argument(help="The task's name.")]
OverwriteOption = Annotated[bool, Option("--overwrite", help="Replace a task that has this name, without asking.")]


def may_overwrite(engine: "tokenpace.Engine", name: str | None, overwrite: bool) -> bool:
    """Asks whether to replace an existing task of this name, if standard input is a terminal."""
    in_use = name is not None and any(task.name == name for task in engine.tasks.list())
    if in_use and not overwrite and sys.stdin and sys.stdin.isatty():
        return typer.confirm(f"There is a task named {name} already. Replace it?", err=True)
    return overwrite


def _describe(engine: "tokenpace.Engine", task: "SavedTask") -> dict[str, Any]:
    method, hidden = task.method, {"name", "examples", "seen", "weights"}
    return {
        "name": task.name,
        "target": task.target,
        "summary": task.summary,
        "method": method.name,
        **task.manifest.model_dump(include={"format", "accuracy", "cases"}),
        **method.model_dump(mode="json", exclude={*hidden, "fallback"}, exclude_defaults=True),
        "examples": len(method.examples),
        "passes_to": method.fallback and method.fallback.model,
        "adapter": engine.tasks.model_of(task, method) if method.name == "lora" else None,
        "folder": str(task.folder),
    }


def list_(engine: PlainEngine, as_json: AsJson = False) -> None:
    """List the saved tasks. Each is a target named task:NAME."""
    tasks = engine.tasks.list()
    if as_json:
        return print_json([_describe(engine, task) for task in tasks])
    if not tasks:
        return say("No task is saved yet. Make one with `tokenpace tune CASES --name NAME`.")
    print_table(["Target", "How it answers"], [[task.target, task.summary] for task in tasks])


def show(engine: PlainEngine, name: TaskArgument, as_json: AsJson = False) -> None:
    """Show a task's method, model, settings and score."""
    described = _describe(engine, engine.tasks.get(name))
    if as_json:
        return print_json(described)
    for key, value in described.items():
        if value:
            print_text(f"{key}: {', '.join(map(str, value)) if isinstance(value, list) else value}\n")


def export(
    engine: PlainEngine, name: TaskArgument, folder: Annotated[Path, Argument(help="A new or empty folder.")]
) -> None:
    """Copy a task to one folder, for another machine. It holds the task's examples, so share it with care."""
    say(f"Wrote {engine.tasks.export(name, folder)}.")


def import_(
    engine: PlainEngine,
    folder: Annotated[Path, Argument(help="The folder of an exported task.")],
    name: Annotated[str | None, Option(help="The name to save it under. By default, the folder's.")] = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Save an exported task on this machine."""
    name = name or folder.resolve().name
    say(f"Saved {engine.tasks.import_(folder, name, may_overwrite(engine, name, overwrite)).target}.")


def delete(engine: PlainEngine, name: TaskArgument, yes: YesOption = False) -> None:
    """Delete a task, with its examples and its adapter."""
    if not yes and sys.stdin.isatty():
        typer.confirm(f"Delete the task {name}?", err=True, abort=True)
    engine.tasks.delete(name)
    say(f"Deleted the task {name}.")
