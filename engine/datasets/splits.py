"""Divides cases into folds, so that a method is scored only on inputs that it has not seen."""

import hashlib
import random
import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Sequence

_PUNCTUATION = re.compile(r"""[\s.,;:!?¿¡。、'"‘’“”]+""")


def duplicate_key(text: str) -> str:
    """Returns a hash that is the same for texts that differ only in case, spacing or punctuation."""
    plain = _PUNCTUATION.sub("", unicodedata.normalize("NFKC", text).casefold())
    return hashlib.sha256(plain.encode()).hexdigest()[:16]


def assign_folds(texts: Sequence[str], strata: Sequence[Hashable], folds: int) -> list[int]:
    """Returns each text's fold. Duplicates share a fold, and each stratum (such as a label) is spread evenly."""
    keys = [duplicate_key(text) for text in texts]
    by_stratum = defaultdict(list)
    for key, stratum in sorted(dict(zip(keys, strata, strict=True)).items()):  # sorted, so row order does not matter
        by_stratum[stratum].append(key)
    dealt = [key for group in by_stratum.values() for key in random.Random(0).sample(group, len(group))]
    fold_of = {key: place % folds for place, key in enumerate(dealt)}
    return [fold_of[key] for key in keys]
