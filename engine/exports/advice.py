"""The advisor."""

from tokenpace.engine.studies.advice.guide import Outlook
from tokenpace.engine.studies.advice.spec import PROMPT_TOKENS, REPLY_TOKENS, Advice, AdviceCandidate, AdviceRequest
from tokenpace.engine.studies.advice.speeds import ExpectedSpeed
