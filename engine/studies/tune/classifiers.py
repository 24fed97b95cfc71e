"""Fits a task's classifiers, and cross-validates them to calibrate their confidence and to find doubtful labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.units import count
from tokenpace.engine.datasets.splits import assign_folds, duplicate_key
from tokenpace.engine.studies.tune.records import Suspect
from tokenpace.engine.tasks.classifier import Classifier, word_counts
from tokenpace.engine.tasks.confidence import Calibration, calibrate
from tokenpace.engine.tasks.encoders import DEFAULT_ENCODER, MULTILINGUAL_ENCODER, Encoders, encode_all
from tokenpace.engine.tasks.method import Method
from tokenpace.engine.tasks.task import Manifest, write_classifiers, write_manifest
from tokenpace.engine.tasks.training_set import TrainingSet

FOLDS = 5
MAX_CROSS_VALIDATED = 1000
"""With more cases than this, only one fold is held out, since it is large enough to estimate accuracy."""
_SUSPECT_CONFIDENCE, _WORTHWHILE_GAIN = 0.8, 0.02
_ENGLISH = """the and of to is are it its my you your i i'm this that with for not have has what how can can't
    be been at from do does don't but or if by we our they there when why where would will please"""
_MINORITY = 0.25


def encoders_for(texts: Sequence[str]) -> list[str]:
    """Returns the English encoder, the multilingual one, or both if the texts are mixed."""
    common = set(_ENGLISH.split())
    telling = [text.casefold().split() for text in texts if len(text.split()) > 4 or not text.isascii()]
    foreign = sum(common.isdisjoint(words) for words in telling) / max(len(telling), 1)
    if _MINORITY < foreign < 1 - _MINORITY:
        return [DEFAULT_ENCODER, MULTILINGUAL_ENCODER]
    return [DEFAULT_ENCODER if foreign <= _MINORITY else MULTILINGUAL_ENCODER]


@dataclass(frozen=True)
class HeldOut:
    """Predictions for cases, each by a classifier that had not seen it."""

    positions: np.ndarray
    labels: np.ndarray
    margins: np.ndarray
    right: np.ndarray


class FittedClassifier:
    """A classifier fitted to all the cases, and one for each fold. `vectors` caches the embeddings by text."""

    def __init__(
        self, job: Job, encoders: Encoders, method: Method, training: TrainingSet, vectors: dict[str, np.ndarray]
    ) -> None:
        texts = [example.text for example in training.examples]
        if method.model:
            encoder, new = encoders.open(job, method.model), [text for text in texts if text not in vectors]
            job.report("tune", f"Encoding {count(len(texts), 'case')} with {short_name(method.model)}")
            if windows := [encoder.windows(encoder.config.default_prompt + text) for text in new]:
                vectors.update(zip(new, encode_all(job, encoder, windows), strict=True))
            method = method.model_copy(update={"revision": encoder.revision})
        job.report("tune", f"Fitting {method.label}")
        features = np.stack([vectors[text] for text in texts]) if method.model else word_counts(texts)
        self._job, self._training, self._features = job, training, features
        self._labels = np.array([training.labels.index(example.answer) for example in training.examples])
        self._folds = np.array(assign_folds(texts, self._labels.tolist(), FOLDS))
        self._classifiers, self._held_out = self._cross_validate(np.ones(len(texts), bool))
        self._classifiers["all"] = Classifier.fit(features, self._labels)
        self.accuracy = float(self._held_out.right.mean())
        self.calibration: Calibration = calibrate(self._held_out.margins.tolist(), self._held_out.right.tolist())
        fields = {"labels": training.labels, "seen": training.seen, "calibration": self.calibration}
        self.method = method.model_copy(update=fields | {"prompt": training.prompt})

    def write(self, folder: Path, with_folds: bool) -> None:
        """Writes the classifier as a task. `with_folds` answers each case by a classifier that has not seen it."""
        kept = self._classifiers if with_folds else {"all": self._classifiers["all"]}
        keys = (duplicate_key(example.text) for example in self._training.examples)
        folds = dict(zip(keys, self._folds.tolist(), strict=True)) if with_folds else {}
        method = self.method.model_copy(update={"weights": write_classifiers(folder, kept)})
        write_manifest(folder, Manifest(method=method, folds=folds))

    def more_examples(self) -> str:
        """Says whether more examples would help, going by how much the second half of them helped."""
        kept = np.zeros(len(self._labels), bool)
        kept[np.lexsort((self._folds, self._labels))[::2]] = True  # every other case of each label
        halved = float(self._cross_validate(kept)[1].right.mean())
        measured = f"a classifier gets {halved:.0%} with half of them, and {self.accuracy:.0%} with all."
        helps = self.accuracy - halved >= _WORTHWHILE_GAIN
        return f"More examples would {'probably help' if helps else 'probably add little'}: {measured}"

    def suspects(self) -> list[Suspect]:
        """Returns the cases that look mislabelled: a classifier not trained on them confidently gives another label."""
        held_out, training, found = self._held_out, self._training, []
        for at in np.flatnonzero(~held_out.right):
            if (confidence := self.calibration.confidence(held_out.margins[at])) >= _SUSPECT_CONFIDENCE:
                case, example = training.cases[held_out.positions[at]], training.examples[held_out.positions[at]]
                suggested = training.labels[held_out.labels[at]]
                found.append(Suspect(case.id, example.text, example.answer, suggested, confidence))
        return found

    def _cross_validate(self, usable: np.ndarray) -> tuple[dict[str, Classifier], HeldOut]:
        classifiers, parts = {}, []
        for fold in np.unique(self._folds)[: FOLDS if len(self._labels) <= MAX_CROSS_VALIDATED else 1]:
            self._job.check_cancelled()
            taught, tried = np.flatnonzero(usable & (self._folds != fold)), np.flatnonzero(self._folds == fold)
            classifiers[str(fold)] = classifier = Classifier.fit(self._features[taught], self._labels[taught])
            labels, margins = classifier.predict(self._features[tried])
            parts.append((tried, labels, margins, labels == self._labels[tried]))
        return classifiers, HeldOut(*map(np.concatenate, zip(*parts, strict=True)))
