"""A task's folder: `task.json` with its method, and the classifier or adapter that the method uses."""

import hashlib
import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.files import read_json, write_atomically
from tokenpace.engine.core.target import TASK_PREFIX
from tokenpace.engine.core.validation import Validated
from tokenpace.engine.datasets.splits import duplicate_key
from tokenpace.engine.tasks.classifier import Classifier, TfIdf, word_counts
from tokenpace.engine.tasks.method import Example, Method

FORMAT = 1
MANIFEST = "task.json"
CLASSIFIER = "classifier.safetensors"
ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter/adapter_model.safetensors", "adapter/adapter_config.json"


class Manifest(Validated):
    """The contents of `task.json`."""

    format: int = FORMAT
    method: Method
    accuracy: float | None = None
    """The share right of the `cases` that it was scored on and had not seen."""
    cases: int = 0
    folds: dict[str, int] = Field(default_factory=dict, repr=False)
    """For cross-validation: each input's duplicate key, and the fold whose classifier has not seen that input."""


class SavedTask:
    """A task as it was read from its folder. Making one refuses a folder that is damaged or too new."""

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
        """One line that says how it answers and how well, and holds nothing of its examples."""
        method, accuracy = self.method, self.manifest.accuracy
        model = f" ({short_name(method.model)})" if method.model else ""
        score = "" if accuracy is None else f", {accuracy:.0%} right on {self.manifest.cases:,} cases"
        return f"{method.label[0].upper()}{method.label[1:]}{model}{score}"

    def classifier_for(self, text: str) -> Classifier:
        return self._classifiers[str(self.manifest.folds.get(duplicate_key(text), "all"))]

    def examples_for(self, method: Method, text: str) -> list[Example]:
        """Returns the examples to show before `text`. Its own duplicate is never one, so any case can be scored."""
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
    def _classifiers(self) -> dict[str, Classifier]:
        return read_classifiers(self.folder)

    def _damaged(self, why: str) -> InputError:
        return InputError(f"The task {self.name} is damaged: {why}. Import or tune it again.")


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


def read_classifiers(folder: Path) -> dict[str, Classifier]:
    from safetensors.numpy import load

    parts: dict[str, dict[str, np.ndarray]] = {}
    for key, array in load((folder / CLASSIFIER).read_bytes()).items():
        part, _, name = key.partition(".")
        parts.setdefault(part, {})[name] = array
    return {part: Classifier.from_arrays(arrays) for part, arrays in parts.items()}


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]
