"""Host Tokenpace as a Hugging Face Space."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from tokenpace.engine.core.errors import Cancelled, InputError
from tokenpace.engine.core.units import format_size
from tokenpace.ui.cli.options import AsJson, OfferedOption, PlainEngine
from tokenpace.ui.cli.output import print_json, print_text, say, wait_for

if TYPE_CHECKING:
    from tokenpace.engine.hosting.space.contents import SpaceContents
    from tokenpace.engine.hosting.space.publish import Existing, Space

DEFAULT_SLEEP_MINUTES = 60
PRICES = "https://huggingface.co/pricing"


def create(
    engine: PlainEngine,
    name: Annotated[str, typer.Argument(metavar="OWNER/NAME", help="The name of the Space on the Hub.")],
    model: OfferedOption = None,
    hardware: Annotated[
        str | None, Option(metavar="NAME", help="cpu-basic (the default), zerogpu, or a paid one such as t4-small.")
    ] = None,
    bucket: Annotated[
        str | None, Option(metavar="OWNER/NAME", help="Keep the history in this private bucket, made if need be.")
    ] = None,
    private: Annotated[
        bool | None, Option("--private/--public", help="Who can open it and read its files. Default: public.")
    ] = None,
    sleep_after: Annotated[
        int | None, Option(min=5, metavar="MINUTES", help="Idle time until paid hardware sleeps. Default: 60.")
    ] = None,
    no_supply: Annotated[bool, Option("--no-supply", help="Upload no conversions; it converts at each start.")] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an existing Space's app. Settings that you do not name stay.")
    ] = False,
    yes: Annotated[bool, Option("--yes", help="Agree to the cost of paid hardware.")] = False,
    dry_run: Annotated[
        Path | None, Option(metavar="DIR", help="Write the files to this new folder, and publish nothing.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Publish Tokenpace as a Space, with its models converted ahead."""
    from tokenpace.engine.core.stream import Jobs
    from tokenpace.engine.hosting.space import publish
    from tokenpace.engine.hosting.space.contents import OWN_PRESETS, SpaceContents, size_of, write_out
    from tokenpace.engine.hosting.space.hardware import BASIC, Hardware
    from tokenpace.engine.models.inventory import check_destination

    publish.check_name(name, "Space")
    if bucket is not None:
        publish.check_name(bucket, "bucket")
    named = None if hardware is None else Hardware.parse(hardware)
    if dry_run:
        check_destination(dry_run)
    existing = None if dry_run else publish.look_up(name, overwrite)
    machine = named or (existing.hardware if existing else Hardware(BASIC))
    if sleep_after and not machine.billed:
        raise InputError(f"--sleep-after is for paid hardware. The Hub decides when {machine} sleeps.")
    if machine.billed and not (existing and existing.hardware == machine):
        sleep_after = sleep_after or DEFAULT_SLEEP_MINUTES
    hidden = bool(existing and existing.private) if private is None else private
    space = publish.Space(name, machine, hidden, bucket, sleep_after and sleep_after * 60)
    config = existing.config if existing else {}
    if config.get("users") and not hidden:
        raise InputError(
            "Its config.toml has passwords, which anyone could read. Move them to a TOKENPACE_USERS secret."
        )
    if existing and existing.private and not hidden:
        raise InputError(
            f"{name} is private, and its earlier commits may hold passwords or weights. Publish under a new name, "
            "or make it public in its settings on the Hub."
        )
    if existing and not model:  # the Space keeps its targets, so it must keep their templates too
        existing = replace(existing, files=[path for path in existing.files if path != OWN_PRESETS])

    contents = SpaceContents(engine, model or [], machine, not no_supply, config, hidden)
    for line in _plan(space, contents, existing):
        say(line)
    if machine.billed and not (yes or dry_run):
        _ask()
    files = {}
    wait_for(Jobs().start(lambda job: files.update(contents.gather(job))))
    for note in contents.notes:
        say(note)
    amount, url = f"{len(files)} files ({format_size(size_of(files))})", None
    if dry_run:
        write_out(files, dry_run)
    else:
        say(f"Uploading {amount}")
        url = publish.publish(space, files, existing)
    if as_json:
        settings = {"hardware": machine.name, "private": hidden, "bucket": bucket}
        print_json({"space": name, "url": url, **settings, "targets": contents.targets, "files": sorted(files)})
    else:
        done = f"It is being built at {url}" if url else f"Wrote {amount} to {dry_run}. Nothing was published."
        print_text(f"{done}\n")


def _plan(space: "Space", contents: "SpaceContents", existing: "Existing | None") -> Iterator[str]:
    from tokenpace.engine.hosting.space.publish import BUCKET_PATH

    yield f"{space.name}: a {'private' if space.private else 'public'} Space on {space.hardware}."
    for offer in contents.hosted:
        converted = "converted here and uploaded" if offer in contents.supplied else "converted at each start"
        yield f"  {offer.target}: {'fetched by the Space' if offer.downloads else converted}"
    if contents.supplied and not space.private:
        yield "Anyone will be able to download the converted models, so check that their licences allow it."
    if space.bucket:
        yield f"History goes to the private bucket {space.bucket}, which counts towards your storage."
    elif not (existing and any(volume.mount_path == BUCKET_PATH for volume in existing.volumes)):
        yield "History is lost at each restart, unless you add --bucket or a TOKENPACE_DATABASE_URL secret."
    if space.hardware.billed:
        sleeps = f" It sleeps after {space.sleep_after_s // 60} idle minutes." if space.sleep_after_s else ""
        yield f"{space.hardware} costs money for as long as it runs, and any visitor wakes it.{sleeps} See {PRICES}"
    else:
        plan = "A free account can have two such Spaces" if space.hardware.has_gpu else "Creating it needs a paid plan"
        yield f"{space.hardware} has no hourly cost. {plan}. See {PRICES}"


def _ask() -> None:
    if not sys.stdin.isatty():
        raise InputError("Nothing was published. Add --yes to agree to the cost.")
    if not typer.confirm("Go on?", err=True):
        raise Cancelled("Nothing was published.")
