"""Quality loss."""

from tokenpace.engine.studies.quality.drift import NEGLIGIBLE_KL, SCALE, SOURCE, drift_words, format_kl
from tokenpace.engine.studies.quality.spec import DEFAULT_REPLY_TOKENS, QualityRequest
