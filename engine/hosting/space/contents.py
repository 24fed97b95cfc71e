"""Gathers a Space's files: the program, its list of targets, and their converted models."""

import json
import logging
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import tomli_w

from tokenpace.engine.backends.provider import Provider, precision_of
from tokenpace.engine.backends.registry import hosted_gpu, provider_of
from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.devices import Device
from tokenpace.engine.core.errors import InputError, StorageError
from tokenpace.engine.core.files import read_json
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import DEFAULT_MODEL, Target
from tokenpace.engine.core.units import format_size
from tokenpace.engine.engine import DEFAULT_BUDGET_SHARE, Engine
from tokenpace.engine.hosting.space.hardware import BASIC, BASIC_MEMORY_BYTES, Hardware
from tokenpace.engine.hosting.space.program import Files, program_files
from tokenpace.engine.models.hub import HUB_TIMEOUT_S, hub_httpx, record_name
from tokenpace.engine.models.inventory import check_destination
from tokenpace.engine.models.library import local_folder
from tokenpace.engine.models.placement import choose, list_options
from tokenpace.engine.models.store import MANIFEST
from tokenpace.engine.presets import ModelPreset, PresetStore
from tokenpace.engine.tasks.task import MANIFEST as TASK_MANIFEST
from tokenpace.engine.tasks.task import SavedTask

log = logging.getLogger(__name__)

MAX_SUPPLIED_BYTES = 10**9  # the size limit of a Space's repository
OWN_PRESETS = "tokenpace/presets/yours.toml"
_ANY_SIZE = 2**62


@dataclass(frozen=True)
class HostedTarget:
    target: Target
    source: Source
    preset: ModelPreset
    downloads: list[str]
    """The files that the Space must download to run the target. A converted model needs none."""


class SpaceContents:
    """Checks the targets without fetching any weights. An existing Space's `config` is kept, except for its targets."""

    def __init__(
        self,
        engine: Engine,
        targets: Sequence[str],
        hardware: Hardware,
        supply: bool,
        config: dict[str, Any],
        private: bool = False,
    ) -> None:
        local = engine.router.local
        self._local, self._library, self._hardware = local, local.placer.library, hardware
        self._presets = local.presets.load()
        self._config = config
        found: dict[Target, HostedTarget | None] = {}
        named = list(map(Target.parse, targets or config.get("serve", {}).get("targets") or [DEFAULT_MODEL]))
        self._tasks = [_publishable(engine.tasks.get(each.model), private) for each in named if each.task is not None]
        for wanted in named:
            each = None if wanted.task is not None else self._host(wanted)
            found[each.target if each else wanted] = each
        self.targets = [str(target) for target in found]
        methods = [each for task in self._tasks for each in (task.method, task.method.fallback) if each and each.model]
        of_tasks = [self._host(Target.parse(str(each.model)), merged=each.name == "lora") for each in methods]
        self.hosted = [each for each in (*found.values(), *of_tasks) if each]
        if hardware.has_gpu and not any(each.target.traits.hosted_gpu for each in self.hosted):
            raise InputError(f"No target would use the GPU of {hardware}. Name one with -m MODEL@{hosted_gpu()}.")
        ways = {(each.preset.model, each.preset.template, each.preset.tokenizer) for each in self.hosted}
        if len(ways) > len({model for model, _, _ in ways}):
            raise InputError("A Space has one template and tokenizer for each model, and two presets differ. Keep one.")
        converted = [each for each in self.hosted if supply and not each.downloads]
        # A public Space's files are public, so gated and private weights stay out of them.
        self.supplied = [o for o in converted if private or _anyone_can_fetch(o.source, o.source.weight_files[-1])]
        self.notes: list[str] = []
        _check_size(sum(each.source.weight_bytes(precision_of(each.target)) or 0 for each in self.supplied))

    def gather(self, job: Job) -> Files:
        """Returns all of the Space's files, after converting the models that are not converted yet."""
        files: Files = {}
        for each in self.supplied:
            folder = self._local.placer.place(job, str(each.target), each.preset.tokenizer).ready.files.folder
            for name in (MANIFEST, *read_json(folder / MANIFEST)["files"]):
                for path in filter(Path.is_file, (folder / name, *(folder / name).glob("*"))):
                    files[f"supplied/models/{path.relative_to(folder.parent).as_posix()}"] = path
        for task in self._tasks:
            # The hashes of the cases stay here, since they would let anyone test whether a text was among them.
            manifest = task.manifest.model_copy(update={"method": task.method.model_copy(update={"seen": ()})})
            files[f"supplied/tasks/{task.name}/{TASK_MANIFEST}"] = manifest.model_dump_json().encode()
            files |= {f"supplied/tasks/{task.name}/{name}": task.folder / name for name in task.files}
        _check_size(size_of(files))
        preload = []
        for each in self.hosted:
            # The record pins the Space to this revision, so that a conversion stays valid when the model is updated.
            source = self._library.catalog.find(each.source.repository)
            files[f"supplied/hub/{record_name(source.name)}"] = json.dumps(asdict(source)).encode()
            if each in self.supplied:
                continue
            wanted = each.downloads or source.small_files() + source.weight_files
            if _anyone_can_fetch(source, wanted[-1]):
                preload.append(f"{source.name} {','.join(wanted)} {source.revision}")
            else:  # the build has no token, and would fail
                self.notes.append(
                    f"{source.name} cannot be fetched without a login now, so the Space downloads it at each start. "
                    "If it is gated or private, give the Space an HF_TOKEN secret."
                )
        serve = {**self._config.get("serve", {}), "targets": self.targets}
        files["config.toml"] = tomli_w.dumps({**self._config, "serve": serve}).encode()
        if presets := self._own_presets():
            files[OWN_PRESETS] = tomli_w.dumps(presets).encode()
        models = list(dict.fromkeys(each.source.repository for each in self.hosted))
        return program_files(self._hardware, models, list(dict.fromkeys(preload))) | files

    def _host(self, wanted: Target, merged: bool = False) -> HostedTarget | None:
        """Plans a target, or returns None for an endpoint of the Space. `merged` means an adapter needs the weights."""
        if wanted.remote and wanted.device in self._config.get("endpoints", {}):
            return None
        if wanted.remote:
            raise InputError(
                f"{wanted} is not on a device of the Space. If it is a remote endpoint, add it to the Space's "
                "config.toml afterwards, with its key as a secret."
            )
        preset = self._presets.model(wanted.model)
        for name in filter(None, (preset.model, preset.tokenizer)):
            if local_folder(name):
                raise InputError(f"{name} is a folder on this machine. Upload it to the Hub, and name it by its id.")
        if wanted.traits.backend and not any(device.kind == wanted.device_kind for device in self._devices()):
            raise InputError(f"A Space cannot run {wanted}: it would have to build that runtime. Choose another.")
        source = self._library.find(preset.model)
        options = list_options(source, self._devices(), self._budget, self._presets.recipes)
        target = choose(wanted, options).target
        downloads = source.small_files() + source.weight_files if merged else self._library.downloads(source, target)
        if target.traits.hosted_gpu:  # the best precision for that GPU is known only on the Space
            target = replace(target, device=hosted_gpu(), precision=wanted.precision)
        return HostedTarget(target, source, preset, downloads)

    def _devices(self) -> list[Device]:
        on_cpu = [
            device
            for device in self._local.placer.devices()
            if device.traits.is_cpu and device.traits.auto_rank is not None and not _is_optional(device)
        ]
        return [
            Device(f"{hosted_gpu()}:0", "", None if self._hardware.has_gpu else f"{self._hardware} has no GPU"),
            *on_cpu,
        ]

    def _budget(self, device: Device) -> int:
        return int(BASIC_MEMORY_BYTES * DEFAULT_BUDGET_SHARE) if self._hardware.name == BASIC else _ANY_SIZE

    def _own_presets(self) -> dict[str, dict[str, Any]]:
        """Returns only those of the user's templates, tokenizers and recipes that these targets need."""
        built_in = PresetStore(Path(__file__)).load()  # no folder, so nothing of the user's
        models, templates = {}, {}
        for number, preset in enumerate(each.preset for each in self.hosted):
            usual = built_in.model(preset.model)
            if (preset.template, preset.tokenizer) != (usual.template, usual.tokenizer):
                models[f"space-{number + 1}"] = preset.model_dump(exclude={"description"}, exclude_none=True)
            template = self._presets.templates.get(name := preset.template or "")
            if template and template != built_in.templates.get(name):
                templates[name] = template.model_dump(exclude={"description"})
        recipes = {
            name: recipe.model_dump(exclude={"description"}, exclude_none=True)
            for name, recipe in self._presets.recipes.items()
            if recipe != built_in.recipes.get(name) and any(each.target.precision == name for each in self.hosted)
        }
        tables = {"models": models, "templates": templates, "recipes": recipes}
        return {table: entries for table, entries in tables.items() if entries}


def _publishable(task: SavedTask, private: bool) -> SavedTask:
    if task.name != task.folder.name.removesuffix(".old"):
        raise InputError(f"{task.target} is a folder on this machine. Import the task, and name it by its name.")
    if not private and any(each and each.examples for each in (task.method, task.method.fallback)):
        raise InputError(
            f"{task.target} holds your examples, and anyone can read a public Space's files. Make the Space private.",
            field="private",
        )
    return task


def _is_optional(device: Device) -> bool:
    return type(provider_of(device.name)).installation is not Provider.installation


def _anyone_can_fetch(source: Source, file: str) -> bool:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(source.name, file), token=False, timeout=HUB_TIMEOUT_S)
    except (hub_httpx().HTTPError, OSError):
        log.info("%s cannot be fetched without a login", source.name, exc_info=True)
        return False
    return True


def _check_size(size: int) -> None:
    if size > MAX_SUPPLIED_BYTES:
        raise InputError(
            f"The converted models take about {format_size(size)}, and a Space's repository holds "
            f"{format_size(MAX_SUPPLIED_BYTES)}. Put the large ones in model repositories with `tokenpace models "
            "export` and `hf upload`, and name those; or add --no-supply, and the Space converts at each start."
        )


def size_of(files: Files) -> int:
    return sum(len(file) if isinstance(file, bytes) else file.stat().st_size for file in files.values())


def write_out(files: Files, folder: Path) -> None:
    check_destination(folder)
    try:
        for name, file in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(file, bytes):
                (folder / name).write_bytes(file)
            else:
                shutil.copyfile(file, folder / name)
    except OSError as error:
        raise StorageError(f"Cannot write {folder}: {error.strerror}. Name another folder.") from None
