"""Linear classifiers over word features or sentence embeddings. Answering needs only NumPy."""

import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

_WORD = re.compile(r"\w+|[^\w\s]")
_HASHED_FEATURES = 2**20
_MAX_FEATURES = 30_000
_EMBEDDING_C = 10.0


def word_counts(texts: Sequence[str]) -> Any:
    """Returns a sparse row for each text: hashed log counts of its words, word bigrams and character 2- to 4-grams.

    The character n-grams help with misspellings, and with languages that have no spaces.
    """
    from scipy.sparse import csr_array

    rows = []
    for text in texts:
        words = [f" {word} " for word in _WORD.findall(unicodedata.normalize("NFKC", text).casefold())]
        runs = [word[at : at + size] for word in words for size in (2, 3, 4) for at in range(len(word) - size + 1)]
        terms = (*words, *map("".join, pairwise(words)), *runs)
        rows.append(Counter(zlib.crc32(term.encode()) % _HASHED_FEATURES for term in terms))
    values = 1 + np.log(np.array([times for row in rows for times in row.values()], np.float32))
    columns = np.array([column for row in rows for column in row], np.int32)
    starts = np.cumsum([0, *map(len, rows)], dtype=np.int32)
    return csr_array((values, columns, starts), (len(rows), _HASHED_FEATURES))


@dataclass(frozen=True)
class TfIdf:
    """Weighs word counts so that rare terms count for more, and gives each row length 1."""

    columns: np.ndarray
    idf: np.ndarray

    @classmethod
    def fit(cls, counts: Any) -> "TfIdf":
        columns, documents = np.unique(counts.indices, return_counts=True)
        kept = np.sort(np.argsort(-documents, kind="stable")[:_MAX_FEATURES])
        return cls(columns[kept], np.log((1 + counts.shape[0]) / (1 + documents[kept]), dtype=np.float32) + 1)

    def weigh(self, counts: Any) -> Any:
        rows = counts[:, self.columns].multiply(self.idf).tocsr()
        return rows.multiply(1 / np.sqrt(rows.power(2).sum(axis=1) + 1e-12)[:, None]).tocsr()


@dataclass(frozen=True)
class Classifier:
    weights: np.ndarray
    """Features × classes."""
    bias: np.ndarray
    classes: np.ndarray
    """The position of each class among the task's labels."""
    tf_idf: TfIdf | None = None
    """This is set if the features are word counts, and not embeddings."""

    @classmethod
    def fit(cls, features: Any, labels: np.ndarray) -> "Classifier":
        from sklearn.linear_model import LogisticRegression
        from sklearn.svm import LinearSVC

        tf_idf = None
        if isinstance(features, np.ndarray):
            # Centred and scaled, since encoders' vectors differ in spread and one regularisation must suit them all.
            centre = features.mean(axis=0)
            scale = 2 / (np.linalg.norm(features - centre, axis=1).mean() + 1e-12)
            fitted = LogisticRegression(C=_EMBEDDING_C, max_iter=1000).fit((features - centre) * scale, labels)
            weights = fitted.coef_.T * scale
            bias = fitted.intercept_ - centre @ weights
        else:
            tf_idf = TfIdf.fit(features)
            fitted = LinearSVC(random_state=0).fit(tf_idf.weigh(features), labels)
            weights, bias = fitted.coef_.T, fitted.intercept_
        if len(fitted.classes_) == 2:  # scikit-learn then scores only the second class
            weights, bias = np.hstack([-weights, weights]) / 2, np.hstack([-bias, bias]) / 2
        return cls(np.ascontiguousarray(weights, np.float32), bias.astype(np.float32), fitted.classes_, tf_idf)

    def predict(self, features: Any) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's label, and the margin by which it beat the next one."""
        scores = (self.tf_idf.weigh(features) if self.tf_idf else features) @ self.weights + self.bias
        second, best = np.partition(scores, -2, axis=1)[:, -2:].T
        return self.classes[scores.argmax(axis=1)], best - second

    def arrays(self) -> dict[str, np.ndarray]:
        own = {"weights": self.weights, "bias": self.bias, "classes": self.classes}
        return own | vars(self.tf_idf) if self.tf_idf else own

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "Classifier":
        tf_idf = TfIdf(arrays["columns"], arrays["idf"]) if "idf" in arrays else None
        return cls(arrays["weights"], arrays["bias"], arrays["classes"], tf_idf)
