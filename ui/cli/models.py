"""`tokenpace models`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.target import AUTO, Target
from tokenpace.engine.core.units import format_size
from tokenpace.ui.cli.options import AsJson, EngineOptions, TokenizerOption, with_groups
from tokenpace.ui.cli.output import follow, print_json, print_table, print_text, say
from tokenpace.ui.wording import common as wording

if TYPE_CHECKING:
    from tokenpace.engine.models.inventory import StoredModel

app = typer.Typer(
    help="List, check, convert, export and remove the models on this machine.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
TargetArgument = Annotated[str, typer.Argument(help="The model, as MODEL, MODEL@DEVICE or MODEL@DEVICE/PRECISION.")]


def _describe(stored: "StoredModel") -> dict[str, Any]:
    return {"name": stored.name, **vars(stored)}


@app.command("list")
def list_models(as_json: AsJson = False) -> None:
    """List the downloaded and converted models, with their sizes."""
    with EngineOptions().open() as engine:
        stored, presets, elsewhere = engine.models.stored(), engine.presets.load(), engine.models.elsewhere()
    if as_json:
        return print_json([_describe(model) for model in stored])
    if stored:
        print_table(wording.STORED_COLUMNS, map(wording.stored_row, stored))
    else:
        say("Nothing is stored yet. A model is fetched at first use, or by `tokenpace models convert`.")
    if elsewhere:
        say(f"Stored by other programs: {', '.join(elsewhere)}")
    say(f"Presets: {', '.join(presets.models)}")


@app.command()
@with_groups
def check(
    options: EngineOptions,
    model: Annotated[str, typer.Argument(help="A Hub id or address, preset, folder or GGUF file.")],
    as_json: AsJson = False,
) -> None:
    """Say where a model can run and whether it fits, without downloading its weights."""
    with options.open() as engine:
        found = engine.models.check(Target.parse_local(model).model)
    if as_json:
        described = [
            {
                "target": str(o.target),
                "memory_bytes": o.memory_bytes,
                "process_bytes": o.process_bytes,
                "fits": o.fits,
                "problem": o.problem,
                "stored": o.target in found.stored,
            }
            for o in found.options
        ]
        return print_json(
            {name: value for name, value in vars(found).items() if name != "stored"} | {"options": described}
        )
    say(wording.check_summary(found))
    print_table(wording.OPTION_COLUMNS, wording.option_rows(found))


@app.command()
@with_groups
def convert(
    options: EngineOptions,
    target: TargetArgument,
    tokenizer: TokenizerOption = None,
    update: Annotated[bool, typer.Option("--update", help="Ask the Hub for a newer revision first.")] = False,
    as_json: AsJson = False,
) -> None:
    """Download a model and convert it for OpenVINO or llama.cpp, ahead of its first use."""
    with options.open() as engine:
        wanted = engine.models.for_conversion(target)
        follow(engine.models.convert(target, tokenizer=tokenizer, update=update))
        found = engine.models.check(wanted.model)
        ready = found.choose(wanted.device, wanted.precision).target
        converted = engine.models.stored(f"{ready.model}@{ready.device_kind}/{ready.precision}")
        stored = [model for model in converted if model.revision == found.revision]
    if as_json:
        print_json({"target": str(ready), "revision": found.revision, "folder": stored[0].folder if stored else None})
    else:
        print_text(f"{ready} is ready.\n")


@app.command()
def remove(
    target: TargetArgument,
    download: Annotated[
        bool, typer.Option("--download", help="Also remove it from the Hugging Face cache, which other programs share.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Remove a model's conversions: one precision, or all. A folder of your own is never touched."""
    wanted = Target.parse_local(target)
    with EngineOptions().open() as engine:
        doomed = [stored for stored in engine.models.stored(target) if stored.kind != "download"]
        downloads = [s for s in engine.models.stored(f"{wanted.model}@{AUTO}") if s.kind == "download"]
        doomed += downloads if download else []
        if not doomed:
            way_out = "Add --download to remove its download." if downloads else "See `tokenpace models list`."
            raise InputError(f"No conversion of {target} is stored. {way_out}")
        for stored in doomed:
            engine.models.remove(stored)
            say(
                f"Removed {stored.name} ({stored.kind}, {format_size(stored.size_bytes + stored.compile_cache_bytes)})."
            )
    if as_json:
        print_json([_describe(stored) for stored in doomed])


@app.command()
@with_groups
def export(
    options: EngineOptions,
    target: TargetArgument,
    folder: Annotated[Path, typer.Argument(help="Where to copy it: a new or empty folder.")],
    as_json: AsJson = False,
) -> None:
    """Copy a converted model to a folder that optimum-intel or llama.cpp can open."""
    with options.open() as engine:
        follow(engine.models.export(target, folder))
    if as_json:
        print_json({"folder": folder.resolve()})
    else:
        print_text(f"Exported to {folder}.\n")
