"""Runs an evaluation: one target after another, so that only one is in memory, and one case at a time."""

import itertools
import logging
import time
from collections.abc import Sequence
from dataclasses import fields, replace
from datetime import UTC, datetime
from typing import Any

from tokenpace.engine.core.appearance import short_name
from tokenpace.engine.core.errors import InputError, ModelError, TokenpaceError
from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import count
from tokenpace.engine.datasets.cases import Case
from tokenpace.engine.datasets.cells import folded
from tokenpace.engine.history.study_items import StudyItem
from tokenpace.engine.measures.checks.base import Reply
from tokenpace.engine.measures.checks.case_set import CaseSet
from tokenpace.engine.models.placement import Option
from tokenpace.engine.serving.manager import ModelCheck
from tokenpace.engine.serving.remote.failures import EndpointFault
from tokenpace.engine.studies.bench.capacity import measure_capacity
from tokenpace.engine.studies.evaluate import findings
from tokenpace.engine.studies.evaluate.baseline import EvalBaseline
from tokenpace.engine.studies.evaluate.cells import MeasuredReply, Respondent
from tokenpace.engine.studies.evaluate.results import FAILED, OTHER, PASSED, EvalReport
from tokenpace.engine.studies.evaluate.spec import EvalRequest
from tokenpace.engine.studies.evaluate.tally import RowTally
from tokenpace.engine.studies.footprint import measure_footprint
from tokenpace.engine.studies.kind import Publish, StudyContext

log = logging.getLogger(__name__)

MAX_ROWS = 128
SHOWN_PROMPT_CHARACTERS = 1000
_CASES_TOGETHER = 100
_PUBLISH_EVERY_S = 1.0


class EvalRunner:
    """Making one checks the cases, the prompts, the baseline and the targets' names. Cells go to `context.items`."""

    def __init__(self, context: StudyContext[Any], request: EvalRequest, publish: Publish[EvalReport]) -> None:
        self._context, self._job, self._request, self._publish = context, context.job, request, publish
        self._cases = cases = CaseSet(request)
        self._baseline = (
            EvalBaseline(request.baseline, cases.under(next(iter(cases.variants)))) if request.baseline else None
        )
        if request.template:
            context.presets.load().template(request.template)
        warnings = [*cases.notes, *(self._baseline.notes if self._baseline else ())]
        if 0 < cases.checked < cases.count:
            warnings.append(f"No answer is expected of {count(cases.count - cases.checked, 'case')}: only times count.")
        self._names = self._list_targets(warnings)
        self._tallies = [
            RowTally(target, variant, name, cases.count)
            for target in self._names
            for variant, name in cases.variants.items()
        ]
        if len(self._tallies) > MAX_ROWS:
            raise InputError(
                f"Targets times prompts is {len(self._tallies)}, and the limit is {MAX_ROWS}. Choose fewer."
            )
        self._published_at = 0.0
        machine, versions = context.router.local.recorder.provenance
        self._report = EvalReport(
            recommended=None,
            reason="",
            rows=[],
            source=cases.name,
            case_count=cases.count,
            check=cases.check.name,
            system=request.system,
            settings=request.settings.model_dump(mode="json", exclude_defaults=True),
            tools=[tool.model_dump() for tool in request.tools],
            requirements=request.model_dump(include={"min_accuracy", "max_p95_s", "max_memory"}, exclude_none=True),
            commonest=cases.commonest,
            warnings=warnings,
            machine=machine,
            versions=versions,
            created_at=datetime.now(UTC),
            id=context.folder.name,
        )
        self._show_progress()

    def run(self) -> None:
        models, failures = self._context.models, list[TokenpaceError]()
        loaded = {resident.target for resident in models.loaded()}
        try:
            for target, name in self._names.items():
                own = {column: tally for column, tally in enumerate(self._tallies) if tally.target == target}
                try:
                    self._measure(name, own)
                except (ModelError, EndpointFault) as error:  # the other targets go on
                    log.info("%s could not be evaluated", target, exc_info=True)
                    failures.append(error)
                    for tally in own.values():
                        tally.error = str(error) if tally.done < self._cases.count else None
                # A visitor's targets are the ones being served, and the last may be wanted next.
                if self._context.owner is None and not target.remote and target not in loaded and len(self._names) > 1:
                    models.unload(str(target))
        finally:
            self._show_progress()
        report = findings.concluded(self._report, self._tallies, self._cases, self._baseline)
        if all(row.error for row in report.rows):
            raise failures[0] if failures else ModelError(f"No case got a reply. {report.rows[0].error}")
        self._publish(report)

    def _list_targets(self, warnings: list[str]) -> dict[Target, str]:
        """Each, with the name to ask for it by: a preset's name can bring a template."""
        names: dict[Target, str] = {}
        for text in self._request.targets:
            asked = self._context.router.check(text)
            if asked.remote:
                if self._request.ranks:
                    raise InputError(f"The check `choice` needs the model's logits, and {text} is remote. Use `exact`.")
                names.setdefault(asked, text)
                continue
            check = self._context.models.check(asked.model)
            options = [check.choose(asked.device, asked.precision)]
            if "@" not in text:
                options = _advised(check, warnings) or options
            for option in options:
                names.setdefault(option.target, text if "@" in text else str(replace(option.target, model=asked.model)))
        return names

    def _measure(self, name: str, tallies: dict[int, RowTally]) -> None:
        request, cases = self._request, self._cases
        first = next(cases.under(next(iter(cases.variants))))
        sample = cases.request(first.item, target=name, owner=self._context.owner)
        respondent = Respondent(self._context.router, self._job, sample, request.prefix_cache)
        for column, tally in tallies.items():
            tally.target = respondent.target  # `auto` may have fallen back
            self._fill_row(respondent, column, tally)
            if request.users and tally.longest_tokens:
                self._serve_users(respondent, tally)
        footprint = measure_footprint(
            self._context.router,
            self._job,
            name,
            tokens=max(tally.longest_tokens for tally in tallies.values()),
            tokenizer=request.tokenizer,
            draft=request.settings.draft,
        )
        for tally in tallies.values():
            tally.memory_bytes = footprint.bytes
            if footprint.problem and (request.max_memory or not tally.target.remote):
                tally.notes.append(f"Its memory is not known: {footprint.problem.rstrip('.')}.")

    def _fill_row(self, respondent: Respondent, column: int, tally: RowTally) -> None:
        cases, is_warm, ranks = self._cases, False, self._request.ranks
        respondent.begin_row()
        waiting = cases.under(tally.variant)
        while chunk := list(itertools.islice(waiting, _CASES_TOGETHER)):
            requests = [cases.request(case.item) for case in chunk]
            choices = [case.choices or cases.choices if ranks else () for case in chunk]
            keys = list(map(respondent.key, requests, (case.item.follow_ups for case in chunk), choices))
            known = self._measured_before(keys, chunk[0].number, respondent.target)
            for case, request, listed, key in zip(chunk, requests, choices, keys, strict=True):
                self._job.check_cancelled()
                if key in known:
                    measured = MeasuredReply(**{each.name: known[key][each.name] for each in fields(MeasuredReply)})
                else:
                    if not is_warm:
                        respondent.warm_up(request, cases.shared_start[tally.variant])
                        is_warm = True
                    self._report_case(tally, case)
                    measured = (
                        respondent.choose(request, listed) if ranks else respondent.write(request, case.item.follow_ups)
                    )
                self._record(column, tally, case, measured, key, reused=key in known)
                if time.monotonic() - self._published_at > _PUBLISH_EVERY_S:
                    self._show_progress()

    def _measured_before(self, keys: Sequence[str], first_case: int, target: Target) -> dict[str, dict[str, Any]]:
        # The model behind an endpoint can change unseen, and that is what a baseline is there to catch.
        if not (self._request.fresh or (target.remote and self._baseline)):
            return self._context.items.find(keys, False) | self._context.items.find(keys, True)
        if self._context.earlier is None:
            return {}
        own = itertools.chain.from_iterable(self._context.stored_items.page(first_case, len(keys)))
        return {item.key: item.content for item in own if item.key}

    def _record(
        self, column: int, tally: RowTally, case: Case, measured: MeasuredReply, key: str, reused: bool
    ) -> None:
        passed, answer = None, None
        if case.expected is not None:
            check = self._cases.check
            try:
                score = check.score(case, Reply(measured.reply, measured.tool_calls, measured.cut))
                passed, answer = (False, None) if measured.error else (score.passed, score.answer)
            except InputError as error:
                raise self._cases.at(case.item.line, case.number, error) from error
            if labels := self._cases.labels:
                expected = next(label for label in labels if folded(label) == folded(check.expected_text(case)))
                given = next((label for label in labels if folded(label) == folded(answer or "")), OTHER)
                tally.confusion[expected, expected if passed else OTHER if given == expected else given] += 1
        tally.add(case.number, measured, passed, reused)
        prompt = case.item.context
        if len(prompt) > SHOWN_PROMPT_CHARACTERS:  # what tells the cases apart is usually at the end
            prompt = "…" + prompt[-SHOWN_PROMPT_CHARACTERS:]
        content = {
            "id": case.id,
            "text": case.text,
            "prompt": prompt,
            "expected": case.expected,
            "passed": passed,
            "answer": answer,
        }
        mark = "" if passed is None else PASSED if passed else FAILED
        content |= vars(measured) | {"reused": reused}
        self._context.items.put(StudyItem(case.number, column, content, None if measured.error else key, mark))

    def _serve_users(self, respondent: Respondent, tally: RowTally) -> None:
        cases = self._cases
        spread = itertools.islice(cases.under(tally.variant), 0, None, cases.count // _CASES_TOGETHER + 1)
        requests = [respondent.own(cases.request(case.item)) for case in spread]
        # A seeded request shares no step. A ranking is served as a reply that is as long as the longest answer.
        changes = {"seed": None} | (
            {"max_tokens": tally.longest_reply_tokens, "ignore_eos": True} if self._request.ranks else {}
        )
        requests = [
            request.model_copy(update={"settings": request.settings.replace(**changes)}) for request in requests
        ]
        try:
            tally.capacity = measure_capacity(self._context.router, self._job, requests, self._request.users)
        except (InputError, ModelError) as error:
            log.info("The capacity of %s could not be measured", tally.target, exc_info=True)
            tally.notes.append(f"Its capacity is not known. {error}")

    def _report_case(self, tally: RowTally, case: Case) -> None:
        done = sum(each.done for each in self._tallies) / (len(self._tallies) * self._cases.count)
        row = short_name(str(tally.target)) + (f", prompt {tally.variant_name}" if tally.variant_name else "")
        self._job.report("evaluate", f"Case {case.number + 1:,} of {self._cases.count:,} on {row}", done)

    def _show_progress(self) -> None:
        self._publish(findings.so_far(self._report, self._tallies, self._cases))
        self._published_at = time.monotonic()


def _advised(check: ModelCheck, warnings: list[str]) -> list[Option]:
    """The options that their backend advises, and any others that are stored already."""
    options = []
    for option in (option for option in check.options if not option.unavailable):
        advised = option.target.traits.advised
        if option.problem:
            warnings.append(f"{option.target} was left out: {option.problem}.")
        elif not advised or option.target.precision in advised or option.target in check.stored:
            options.append(option)
    if new := sum(option.target not in check.stored for option in options):
        warnings.append(
            f"{check.model} stands for {count(len(options), 'option')}, with {new} to download or convert first. "
            "To run only the usual one, end its name with @auto."
        )
    return options
