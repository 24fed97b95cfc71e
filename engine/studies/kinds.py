"""Every kind of study. A new one is a `study.py` in its folder, and a line here."""

from typing import Any

from tokenpace.engine.studies.advice.study import ADVICE_STUDY
from tokenpace.engine.studies.batch.study import BATCH_STUDY
from tokenpace.engine.studies.bench.study import BENCH_STUDY
from tokenpace.engine.studies.compare.study import COMPARE_STUDY
from tokenpace.engine.studies.evaluate.study import EVALUATE_STUDY
from tokenpace.engine.studies.kind import StudyKind
from tokenpace.engine.studies.quality import QUALITY_STUDY
from tokenpace.engine.studies.tune.study import TUNE_STUDY

KINDS: list[StudyKind[Any, Any]] = [
    COMPARE_STUDY,
    BATCH_STUDY,
    BENCH_STUDY,
    QUALITY_STUDY,
    ADVICE_STUDY,
    TUNE_STUDY,  # before EVALUATE_STUDY, since a TuneRequest is also an EvalRequest
    EVALUATE_STUDY,
]
