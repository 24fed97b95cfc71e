"""List, check, convert, export and remove the models on this machine."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.target import AUTO, Target
from tokenpace.engine.core.units import format_size
from tokenpace.ui.cli.options import AsJson, EngineWithFlags, PlainEngine, TokenizerOption
from tokenpace.ui.cli.output import print_json, print_table, print_text, say, wait_for
from tokenpace.ui.wording import common as wording

if TYPE_CHECKING:
    from tokenpace.engine.models.inventory import StoredModel

TargetArgument = Annotated[str, Argument(help="The model, as MODEL, MODEL@DEVICE or MODEL@DEVICE/PRECISION.")]


def _describe(stored: "StoredModel") -> dict[str, Any]:
    return {"name": stored.name, **vars(stored)}


def list_(engine: PlainEngine, as_json: AsJson = False) -> None:
    """List the downloaded and converted models, with their sizes."""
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


def check(
    engine: EngineWithFlags,
    model: Annotated[str, Argument(help="A Hub id or address, preset, folder or GGUF file.")],
    as_json: AsJson = False,
) -> None:
    """Say where a model can run and whether it fits, without downloading its weights."""
    found = engine.models.check(Target.parse_local(model).model)
    if as_json:
        facts = {name: value for name, value in vars(found).items() if name != "stored"}
        described = [
            {"target": str(option.target), "stored": option.target in found.stored}
            | {name: getattr(option, name) for name in ("memory_bytes", "process_bytes", "fits", "problem")}
            for option in found.options
        ]
        return print_json(facts | {"options": described})
    say(wording.check_summary(found))
    print_table(wording.OPTION_COLUMNS, wording.option_rows(found))


def convert(
    engine: EngineWithFlags,
    target: TargetArgument,
    tokenizer: TokenizerOption = None,
    update: Annotated[bool, Option("--update", help="Ask the Hub for a newer revision first.")] = False,
    as_json: AsJson = False,
) -> None:
    """Download a model and convert it for OpenVINO or llama.cpp, ahead of its first use."""
    wanted = engine.models.for_conversion(target)
    wait_for(engine.models.convert(target, tokenizer=tokenizer, update=update))
    found = engine.models.check(wanted.model)
    ready = found.choose(wanted.device, wanted.precision).target
    converted = engine.models.stored(f"{ready.model}@{ready.device_kind}/{ready.precision}")
    stored = [model for model in converted if model.revision == found.revision]
    if as_json:
        print_json({"target": str(ready), "revision": found.revision, "folder": stored[0].folder if stored else None})
    else:
        print_text(f"{ready} is ready.\n")


def remove(
    engine: PlainEngine,
    target: TargetArgument,
    download: Annotated[
        bool, Option("--download", help="Also remove it from the Hugging Face cache, which other programs share.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Remove a model's conversions: one precision, or all. A folder of your own is never touched."""
    wanted = Target.parse_local(target)
    doomed = [stored for stored in engine.models.stored(target) if stored.kind != "download"]
    downloads = [s for s in engine.models.stored(f"{wanted.model}@{AUTO}") if s.kind == "download"]
    doomed += downloads if download else []
    if not doomed:
        way_out = "Add --download to remove its download." if downloads else "See `tokenpace models list`."
        raise InputError(f"No conversion of {target} is stored. {way_out}")
    for stored in doomed:
        engine.models.remove(stored)
        size = format_size(stored.size_bytes + stored.compile_cache_bytes)
        say(f"Removed {stored.name} ({stored.kind}, {size}).")
    if as_json:
        print_json([_describe(stored) for stored in doomed])


def export(
    engine: EngineWithFlags,
    target: TargetArgument,
    folder: Annotated[Path, Argument(help="Where to copy it: a new or empty folder.")],
    as_json: AsJson = False,
) -> None:
    """Copy a converted model to a folder that optimum-intel or llama.cpp can open."""
    wait_for(engine.models.export(target, folder))
    if as_json:
        print_json({"folder": folder.resolve()})
    else:
        print_text(f"Exported to {folder}.\n")
