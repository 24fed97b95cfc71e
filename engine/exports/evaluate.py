"""Evaluations."""

from tokenpace.engine.studies.evaluate.checks import as_text
from tokenpace.engine.studies.evaluate.document import to_html
from tokenpace.engine.studies.evaluate.plot import plot
from tokenpace.engine.studies.evaluate.results import FAILED, EvalCase, EvalReport
from tokenpace.engine.studies.evaluate.spec import EvalRequest
from tokenpace.engine.studies.evaluate.tables import notes, sections
from tokenpace.engine.studies.evaluate.verdict import row_names
