"""What all studies share."""

from tokenpace.engine.history.studies import StudyStatus
from tokenpace.engine.history.study_items import StudyItem
from tokenpace.engine.studies.footprint import MEMORY_MEANING
from tokenpace.engine.studies.studies import Studies
from tokenpace.engine.studies.study import Study
