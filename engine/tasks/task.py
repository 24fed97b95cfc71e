"""Saved tasks. Each is a folder with `task.json` and any classifier or adapter, and is written atomically."""

import hashlib
import json
import logging
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from pydantic import Field

from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.core.errors import InputError, StorageError, TokenpaceError
from tokenpace.engine.core.files import flush_to_disk, read_json, write_atomically
from tokenpace.engine.core.target import TASK_PREFIX, Target
from tokenpace.engine.core.validation import Validated
from tokenpace.engine.datasets.splits import duplicate_key
from tokenpace.engine.models.inventory import check_destination
from tokenpace.engine.models.store import SUPPLIED_VARIABLE, with_supplied
from tokenpace.engine.serving.manager import ModelManager
from tokenpace.engine.tasks.classifier import Classifier, TfIdf, word_counts
from tokenpace.engine.tasks.method import Example, Method

log = logging.getLogger(__name__)

FORMAT = 1
MANIFEST = "task.json"
CLASSIFIER = "classifier.safetensors"
ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter/adapter_model.safetensors", "adapter/adapter_config.json"
NAME_IN_USE, NO_SUCH_TASK = "task_name_in_use", "no_such_task"
_NAME = re.compile(r"[A-Za-z0-9][\w-]{0,63}", re.ASCII)
_OWN_MODEL = "./model"  # where an export keeps a model that is a folder, and so cannot be downloaded
_PICKLES = ("*.bin", "*.pt", "*.pth", "*.pkl", "*.ckpt")


class Manifest(Validated):
    """The contents of `task.json`."""

    format: int = FORMAT
    method: Method
    accuracy: float | None = None
    """The task's accuracy on held-out cases. `cases` is their number."""
    cases: int = 0
    folds: dict[str, int] = Field(default_factory=dict, repr=False)
    """For cross-validation: each input's duplicate key, and the fold whose classifier has not seen that input."""


class SavedTask:
    """A task that was read from its folder. A folder that is damaged or too new is refused."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        fields = read_json(folder / MANIFEST)
        if fields.get("format") != FORMAT:
            raise InputError(
                f"The task {name} has format {fields.get('format')!r:.20}, and this version reads format {FORMAT}. "
                "Upgrade Tokenpace, or tune the task again."
            )
        try:
            self.manifest = Manifest(**fields)
        except InputError as error:
            raise self._damaged(str(error).rstrip(".")) from error
        self.method = method = self.manifest.method
        if (method.model is None) != (method.name == "words"):
            raise self._damaged("its model does not suit its method")
        if absent := [file for file in self.files if not (folder / file).is_file()]:
            raise self._damaged(f"it lacks {absent[0]}")
        if self.files and file_digest(folder / self.files[0]) != method.weights:
            raise self._damaged(f"{self.files[0]} has changed")

    @property
    def target(self) -> str:
        return TASK_PREFIX + self.name

    @cached_property
    def digest(self) -> str:
        return self.method.digest

    @property
    def files(self) -> list[str]:
        """The files beside the manifest, with the weights first."""
        if self.method.is_classifier:
            return [CLASSIFIER]
        return [ADAPTER_WEIGHTS, ADAPTER_CONFIG] if self.method.name == "lora" else []

    @property
    def summary(self) -> str:
        """One line with the task's method and accuracy. It reveals nothing of the examples."""
        method, accuracy = self.method, self.manifest.accuracy
        model = f" ({short_name(method.model)})" if method.model else ""
        score = "" if accuracy is None else f", {accuracy:.0%} right on {self.manifest.cases:,} cases"
        return f"{method.label[0].upper()}{method.label[1:]}{model}{score}"

    def classifier_for(self, text: str) -> Classifier:
        return self.classifiers[str(self.manifest.folds.get(duplicate_key(text), "all"))]

    def examples_for(self, method: Method, text: str) -> list[Example]:
        """Returns the few-shot examples for `text`. Duplicates of `text` are left out, so its answer cannot leak."""
        if not method.shots:
            return []
        order: Any = range(len(method.examples))
        if method.name == "nearest":
            tf_idf, rows = self._index
            order = np.argsort(-(rows @ tf_idf.weigh(word_counts([text])).toarray()[0]), kind="stable")
        key, chosen = duplicate_key(text), list[Example]()
        for example in (method.examples[place] for place in order):
            if len(chosen) == method.shots:
                break
            if duplicate_key(example.text) != key:
                chosen.append(example)
        return chosen[::-1] if method.name == "nearest" else chosen  # a model follows the last example most

    @cached_property
    def _index(self) -> tuple[TfIdf, Any]:
        method = self.method if self.method.name == "nearest" else self.method.fallback or self.method
        counts = word_counts([example.text for example in method.examples])
        return (tf_idf := TfIdf.fit(counts)), tf_idf.weigh(counts)

    @cached_property
    def classifiers(self) -> dict[str, Classifier]:
        """The classifier trained on every case, under "all", and any cross-validation classifiers, under their fold."""
        from safetensors.numpy import load

        parts: dict[str, dict[str, np.ndarray]] = {}
        for key, array in load((self.folder / CLASSIFIER).read_bytes()).items():
            part, _, name = key.partition(".")
            parts.setdefault(part, {})[name] = array
        return {part: Classifier.from_arrays(arrays) for part, arrays in parts.items()}

    def _damaged(self, why: str) -> InputError:
        return InputError(f"The task {self.name} is damaged: {why}. Import or tune it again.")


class Tasks:
    """The store behind `engine.tasks`. A `name` is a task's name, with or without `task:`, or its folder's path."""

    def __init__(self, home: Path, models: ModelManager) -> None:
        self._folder, self._adapters, self._models = home / "tasks", home / "adapters", models
        self._read = lru_cache(maxsize=16)(lambda name, folder, stamp: SavedTask(name, folder))

    def list(self) -> list[SavedTask]:
        """Returns the tasks that can be read, by name."""
        found = (path.parent.name for place in with_supplied(self._folder) for path in place.glob(f"*/{MANIFEST}"))
        tasks = []
        for name in sorted(filter(_NAME.fullmatch, {name.removesuffix(".old") for name in found})):
            try:
                tasks.append(self.get(name))
            except TokenpaceError:
                log.info("The task %s is passed over", name, exc_info=True)
        return tasks

    def get(self, name: str) -> SavedTask:
        name = name.removeprefix(TASK_PREFIX)
        if not (folder := self._find(name)):
            raise InputError(
                f"There is no task {name[:200]!r}. Name a saved one, or the path of an exported one.", NO_SUCH_TASK
            )
        status = (folder / MANIFEST).stat()
        return self._read(name, folder, (status.st_mtime_ns, status.st_ino, status.st_size))

    def check_name(self, name: str, overwrite: bool = False, field: str = "name") -> None:
        """Refuses a name that a new task cannot have."""
        if not _NAME.fullmatch(name):
            raise InputError("A task's name is up to 64 letters, digits, - and _, such as router.", field=field)
        if not overwrite and self._find(name):
            raise InputError(f"There is a task named {name} already. Choose another name.", NAME_IN_USE, field=field)

    def save(self, name: str, manifest: Manifest, source: SavedTask | None, overwrite: bool = False) -> SavedTask:
        """Saves a task with the weights of `source`. If the process is killed meanwhile, the old task stays whole."""
        folder, old = self._folder / name, self._folder / f"{name}.old"
        with _writing(self._folder), FileLock(self._folder / ".lock"):
            self.check_name(name, overwrite)
            for leftover in self._folder.glob(".new-*"):
                shutil.rmtree(leftover, ignore_errors=True)
            with _new_folder(folder) as new:
                _copy(manifest, source, new)
                if folder.exists():
                    shutil.rmtree(old, ignore_errors=True)
                    folder.rename(old)  # `_find` takes this one until the new one is in place
            self.discard(old)
        return self.get(name)

    def export(self, name: str, destination: str | PathLike[str]) -> Path:
        """Copies a task to a new folder, which works on any machine that can download its model."""
        task, folder = self.get(name), Path(destination).expanduser().resolve()
        check_destination(folder)
        with _writing(folder.parent), _new_folder(folder) as new:
            method = task.method
            if method.model and Path((model := self._base_of(task, method)).model).is_dir() and not model.remote:
                method = method.model_copy(update={"model": str(replace(model, model=_OWN_MODEL)), "revision": None})
                _copy_model(Path(model.model), new / _OWN_MODEL)
            _copy(task.manifest.model_copy(update={"method": method}), task, new)
        return folder

    def import_(self, folder: str | PathLike[str], name: str | None = None, overwrite: bool = False) -> SavedTask:
        """Saves an exported task, under its folder's name unless another is given."""
        task = self.get(str(Path(folder).expanduser().resolve()))
        return self.save(name or task.folder.name, task.manifest, task, overwrite)

    def delete(self, name: str) -> None:
        name = name.removeprefix(TASK_PREFIX)
        if not (_NAME.fullmatch(name) and (folder := self._find(name))):
            raise InputError(f"There is no saved task {name[:200]!r}.", NO_SUCH_TASK)
        if folder.parent != self._folder:
            raise InputError(f"{folder} is supplied through {SUPPLIED_VARIABLE}, which is only read. Delete it there.")
        with _writing(self._folder), FileLock(self._folder / ".lock"):
            self.discard(self._folder / f"{name}.old")
            self.discard(self._folder / name)

    @staticmethod
    def _base_of(task: SavedTask, method: Method) -> Target:
        """Returns the target of the method's model, without any adapter."""
        target = Target.parse(str(method.model))
        return replace(target, model=str(task.folder / _OWN_MODEL)) if target.model == _OWN_MODEL else target

    def model_of(self, task: SavedTask, method: Method) -> str:
        """Returns the target that the method's requests go to."""
        base = self._base_of(task, method)
        if method.name != "lora":
            return str(base)
        # Conversions are kept by the model's path. With one path for each adapter, a task that is saved or renamed
        # runs on the very conversion that was scored.
        if not (folder := self._adapter_folder(task)).is_dir():
            with _writing(self._adapters), FileLock(self._adapters / ".lock"):
                if not folder.is_dir():
                    with _new_folder(folder) as new:
                        shutil.copyfile(task.folder / ADAPTER_WEIGHTS, new / Path(ADAPTER_WEIGHTS).name)
                        config = read_json(task.folder / ADAPTER_CONFIG)
                        config["base_model_name_or_path"] = self._models.full_name(base.model)
                        write_atomically(new / Path(ADAPTER_CONFIG).name, json.dumps(config, indent=2))
        return str(replace(base, model=str(folder)))

    def remove_merge(self, name: str) -> None:
        """Deletes the full-precision merge of a task's adapter, if the task runs from a converted copy."""
        stored = self._models.stored(f"{self._adapter_folder(self.get(name))}@auto")
        if any(each.kind == "converted" for each in stored):
            for merge in (each for each in stored if each.kind == "merged"):
                self._models.remove(merge)

    def _adapter_folder(self, task: SavedTask) -> Path:
        base = self._models.full_name(self._base_of(task, task.method).model)
        key = hashlib.sha256(f"{base} {task.method.weights}".encode()).hexdigest()[:8]
        return self._adapters / f"{Path(base).name.removesuffix('-Instruct')}-lora-{key}"

    def _find(self, name: str) -> Path | None:
        if _NAME.fullmatch(name):
            places = [place / each for place in with_supplied(self._folder) for each in (name, f"{name}.old")]
        else:
            places = [Path(name).expanduser().resolve()] if name and len(name) < 1000 else []
        return next((place for place in places if (place / MANIFEST).is_file()), None)

    def discard(self, folder: Path) -> None:
        """Removes a task's folder, and its adapter's merges and conversions unless another task uses that adapter."""
        try:
            task = SavedTask(folder.name, folder)
            adapter = self._adapter_folder(task) if task.method.name == "lora" else None
        except TokenpaceError:  # it is absent or damaged
            adapter = None
        (folder / MANIFEST).unlink(missing_ok=True)  # first, so that a half-removed folder is no task
        shutil.rmtree(folder, ignore_errors=True)
        if adapter and adapter not in (self._adapter_folder(t) for t in self.list() if t.method.name == "lora"):
            for stored in self._models.stored(f"{adapter}@auto"):
                self._models.remove(stored)
            shutil.rmtree(adapter, ignore_errors=True)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    fields = {"format": FORMAT, **manifest.model_dump(mode="json", exclude_defaults=True)}
    fields["method"] = {"name": manifest.method.name, **fields["method"]}
    write_atomically(folder / MANIFEST, json.dumps(fields, indent=2, ensure_ascii=False))


def write_classifiers(folder: Path, classifiers: Mapping[str, Classifier]) -> str:
    """Writes the classifier of "all" cases and those of any folds to one file, and returns its hash."""
    from safetensors.numpy import save

    arrays = {f"{part}.{name}": array for part, each in classifiers.items() for name, array in each.arrays().items()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CLASSIFIER).write_bytes(save(arrays))
    return file_digest(folder / CLASSIFIER)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise StorageError(f"Cannot write to {folder}: {error.strerror or 'the disk may be full'}.") from error


@contextmanager
def _new_folder(destination: Path) -> Iterator[Path]:
    """Yields an empty folder, which becomes `destination` by one rename if the block succeeds."""
    new = Path(tempfile.mkdtemp(prefix=".new-", dir=destination.parent))
    try:
        yield new
        for file in filter(Path.is_file, new.rglob("*")):
            flush_to_disk(file)
        if destination.exists():
            destination.rmdir()
        new.rename(destination)
    finally:
        shutil.rmtree(new, ignore_errors=True)


def _copy(manifest: Manifest, source: SavedTask | None, folder: Path) -> None:
    """Writes a task with the files that its method names, and no others. The folds' classifiers are left behind."""
    method = manifest.method
    if source and source.method.is_classifier:
        method = method.model_copy(update={"weights": write_classifiers(folder, {"all": source.classifiers["all"]})})
    elif source:
        for file in source.files:
            (folder / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(source.folder / file, folder / file)
    if source and (source.folder / _OWN_MODEL).is_dir() and not (folder / _OWN_MODEL).exists():
        _copy_model(source.folder / _OWN_MODEL, folder / _OWN_MODEL)
    write_manifest(folder, manifest.model_copy(update={"method": method, "folds": {}}))


def _copy_model(model: Path, destination: Path) -> None:
    def pickles(folder: str, names: list[str]) -> set[str]:
        found = shutil.ignore_patterns(".*", *_PICKLES)(folder, names)
        return {name for name in found if not name.startswith("openvino_")}

    if any(model.glob("pytorch_model*.bin")) and not any(model.glob("*.safetensors")):
        raise InputError(f"The weights in {model} are a pickle, which a task never holds. Save them as safetensors.")
    shutil.copytree(model, destination, ignore=pickles, copy_function=shutil.copyfile)
