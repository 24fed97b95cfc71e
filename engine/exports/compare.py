"""Comparisons."""

from tokenpace.engine.studies.compare.blind import NO_VOTE
from tokenpace.engine.studies.compare.comparison import MAX_COLUMNS, MIN_COLUMNS
from tokenpace.engine.studies.compare.ranking import MIN_VOTES, Standing
from tokenpace.engine.studies.compare.records import (
    VARIANT_LENGTH,
    ComparedReply,
    ComparedTurn,
    ComparisonRequest,
    ComparisonResult,
)
