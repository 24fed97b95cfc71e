"""Batches."""

from tokenpace.engine.studies.batch.result import BatchResult
from tokenpace.engine.studies.batch.spec import DEFAULT_BATCH_SIZE, DEFAULT_BATCH_TOKENS, UNCONDITIONAL_SAMPLES, Batch
from tokenpace.engine.studies.batch.window import ConcurrencyPoint
