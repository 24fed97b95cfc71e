"""The check for a reply that should pick one of several labels or options."""

import re
from collections.abc import Callable, Sequence

from tokenpace.engine.datasets.answers import Answers, label_key
from tokenpace.engine.datasets.cases import Case
from tokenpace.engine.datasets.cells import folded
from tokenpace.engine.datasets.items import MAX_CHOICES
from tokenpace.engine.measures.checks.base import Check, ModelOutput, Score
from tokenpace.engine.measures.checks.mentions import Mention, find_mentions, readable

SHORT_REPLY_WORDS = 30
"""In a longer reply, a label counts only where the wording presents it as the answer."""
_LEAD_IN = r"""[\s*`"'(\[:「]*(?:(?:an?|the|option|label|probably|clearly|most likely)\b[\s*`"'(\[]*)*\Z"""
_STATED = re.compile(
    r"(?:\b(?:answer|label|category|class|classification|intent|sentiment|option|choice|verdict)\b"
    r"(?:[^.,;:\n]{0,40}? (?:is|would be|should be)\b|[*\"]*:)"
    r"|\b(?:classif|label|categori[sz])[^.,;:\n]{0,30} as\b|(?:答案|类别|分类|标签)[是为:]|=)" + _LEAD_IN,
    re.IGNORECASE,
)
_PREDICATE = re.compile(r"(?:\b(?:is|as|be|about|under|like|choose|pick|with)|'s|是|属于)" + _LEAD_IN, re.IGNORECASE)
_BETWEEN_LISTED = re.compile(r"(?:[ ,;/|、*`\"'().:\[\]-]|\b(?:or|and|an?)\b|或者?|和|\n(?!\n)(?:\d+[.)])?)*")
_SOMEONES = re.compile(r"\b(?:your|my|our|their)\s\Z", re.IGNORECASE)


class LabelCheck(Check):
    wants = "a label"

    def __init__(self, name: str, argument: str, answers: Answers) -> None:
        super().__init__(name, argument, answers)
        # The user may ask for this check where the answers repeat too seldom to look like labels.
        self._labels = answers.labels or (tuple(answers.counts) if len(answers.counts) <= MAX_CHOICES else ())
        self.description = (
            f"A reply passes if it picks the right one of the {len(self._labels or answers.counts)} labels."
        )
        if answers.kind == "options":
            self.wants = "one of the options"
            self.description = "A reply passes if it picks the right option, by its letter or its text."

    def compare(self, case: Case, reply: ModelOutput) -> Score:
        labels = case.choices or self._labels or [self.expected_text(case)]
        accepted = set(map(label_key, case.accepted))
        others = [each for each in case.accepted if isinstance(each, str) and not case.choices]
        picked = picked_labels(reply.text, {label: label for label in (*others, *labels)} | case.markers)
        if not picked:
            return Score(False, None, "no_answer", f"The reply does not give {self.wants}.")
        if len(picked) > 1 and not accepted.issuperset(map(label_key, picked)):
            return Score(False, None, "several", f"The reply names {', '.join(picked[:5])}, and picks none.")
        return Score.of(label_key(picked[0]) in accepted, picked[0])


def picked_labels(reply: str, spellings: dict[str, str]) -> list[str]:
    """Returns the one label that a reply picks, or all that it names if it picks none."""
    text = readable(reply)
    exact = {folded(spelling): label for spelling, label in spellings.items()}
    for bare in (text, text.strip("*`\"'.!。 \n"), text.strip("*`\"'.!。()[] \n")):
        if folded(bare) in exact:
            return [exact[folded(bare)]]
    bracketless = {spelling.strip("()[]<>.") or spelling: label for spelling, label in spellings.items()}
    mentions = find_mentions(text, bracketless | spellings)
    meant = [each for each in mentions if not each.negated and not _SOMEONES.search(each.before)]
    lists = _lists(text, meant)
    alone = [each for run in lists if len(_labels(run)) == 1 for each in run]
    if stated := [each for each in alone if _STATED.search(each.before)]:
        return [stated[-1].answer]
    is_short = len(text.split()) <= SHORT_REPLY_WORDS
    signs: list[Callable[[Mention], object]] = [_opens_a_line, _is_emphasised, lambda m: _PREDICATE.search(m.before)]
    for sign in (*signs, lambda _: is_short):
        if len(found := _labels([each for each in alone if sign(each)])) == 1:
            return found
        if found:
            break
    if not meant:  # "It isn't spam" picks the label `not_spam`
        opposites = {re.sub(r"^no[nt][\W_]?", "", spelling): label for spelling, label in exact.items()}
        for denied in (each.answer for each in mentions if each.negated):
            if (opposite := opposites.get(folded(denied), denied)) != denied:
                return [opposite]
    return _labels(meant) if len(_labels(meant)) > 1 else []


def _labels(mentions: Sequence[Mention]) -> list[str]:
    return list(dict.fromkeys(each.answer for each in mentions))


def _lists(text: str, mentions: Sequence[Mention]) -> list[list[Mention]]:
    """Groups the mentions that follow one another with only a comma, a bullet or an "or" between them."""
    runs: list[list[Mention]] = []
    for each in mentions:
        gap = text[runs[-1][-1].end : each.start] if runs else ""
        ends_sentence = ". " in gap and "\n" not in gap and runs[-1][-1].answer != each.answer
        if runs and len(gap) < 20 and _BETWEEN_LISTED.fullmatch(gap) and not ends_sentence:
            runs[-1].append(each)
        else:
            runs.append([each])
    return runs


def _opens_a_line(mention: Mention) -> bool:
    starts_in_view = "\n" in mention.before or mention.start == len(mention.before)
    opens = starts_in_view and re.search(r"(?:\A|\n)(?:\d+[.)] )?[ *`\"'#>(\[-]*\Z", mention.before)
    return bool(opens and re.match(r"[*`\"'\]]*(?:[.,:;!)。\n]| [-(—]| because| *\Z)", mention.after))


def _is_emphasised(mention: Mention) -> bool:
    return bool(re.search(r"[*`\"「{]\Z", mention.before) and re.match(r"\.?[*`\"」}]", mention.after))
