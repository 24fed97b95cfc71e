"""Every kind of study. A new one is a `study.py` in its folder, and a line here."""

from typing import Any

from tokenpace.engine.studies.advice.study import ADVICE
from tokenpace.engine.studies.batch.study import BATCH
from tokenpace.engine.studies.bench.study import BENCH
from tokenpace.engine.studies.compare.study import COMPARE
from tokenpace.engine.studies.evaluate.study import EVALUATE
from tokenpace.engine.studies.kind import StudyKind
from tokenpace.engine.studies.quality.study import QUALITY

KINDS: list[StudyKind[Any, Any]] = [
    COMPARE,
    BATCH,
    BENCH,
    QUALITY,
    ADVICE,
    EVALUATE,
]
