"""Answers requests for `task:NAME`. The router hands them here, whether they come from a chat, the API or a study."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.events import Delta, Event, Finished, Refused, Started
from tokenpace.engine.core.machine import CpuWatch, process_memory
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.policy import RunPolicy
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.run import Run, Runtime
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import Target
from tokenpace.engine.serving.router import Router
from tokenpace.engine.tasks.classifier import word_counts
from tokenpace.engine.tasks.confidence import Calibration, log_odds
from tokenpace.engine.tasks.encoders import MAX_TEXT_CHARACTERS, Encoders
from tokenpace.engine.tasks.method import BARE_PROMPT, Example, Method
from tokenpace.engine.tasks.task import SavedTask, Tasks

ABSTAINED, PASSED_ON, WITHHELD = "abstained", "passed_on", "withheld"
"""The codes of the notices on a run whose reply is not simply the method's own answer."""
_MODEL_CHANGED = Notice("The model has changed since this task was scored. Tune it again.", "model_changed")
_PASSED_ON = Notice("The task was unsure, so its larger model answered.", PASSED_ON, severity="info")
_WITHHELD = Notice(
    "The reply was withheld, because it repeats one of the task's private examples.", WITHHELD, severity="serious"
)
_NO_REPLY = {"text": "", "reasoning": "", "token_ids": [], "tool_calls": ()}
_INPUT_FIELDS = {"prompt", "messages", "images", "files"}
_FREE_FIELDS = {*_INPUT_FIELDS, "target", "settings", "reuse_key", "workload", "owner", "tool_choice"}
_FREE_SETTINGS = {"max_tokens", "seed", "speculate"}
_QUOTED_CHARACTERS = 24


class TaskServer:
    """Runs saved tasks for the router: it answers by a classifier, or asks the task's model."""

    def __init__(self, router: Router, tasks: Tasks, encoders: Encoders) -> None:
        self.router, self.tasks, self.encoders = router, tasks, encoders

    def method(self, target: str | Target) -> Method:
        """Returns how any target answers. It raises if the target is a task that does not exist."""
        name = Target.parse(str(target)).task
        return BARE_PROMPT if name is None else self.tasks.get(name).method

    def prepare(self, job: Job, target: str | Target) -> None:
        """Downloads and converts all that a task needs."""
        task = self.tasks.get(str(Target.parse(str(target)).task))
        for method in filter(None, (task.method, task.method.fallback)):
            if method.name == "encoder":
                self.encoders.open(job, self.tasks.model_of(task, method))
            elif method.model and not self.router.check(method.model).remote:
                self.router.local.placer.place(job, self.tasks.model_of(task, method), method.tokenizer)

    def generate(self, job: Job, requests: Sequence[Request], policy: RunPolicy) -> None:
        """Emits the requests' events, stores their runs, and returns when all have ended."""
        task = self.tasks.get(str(Target.parse(requests[0].target).task))
        _Answering(self, job, task, requests, policy).run()


class _Answering:
    """Answers one call's requests. Their events and runs show the user's text as the prompt, and never an example."""

    def __init__(
        self, server: TaskServer, job: Job, task: SavedTask, requests: Sequence[Request], policy: RunPolicy
    ) -> None:
        self._server, self._job, self._task, self._requests, self._policy = server, job, task, requests, policy
        self._recorder = server.router.local.recorder
        self._texts: dict[int, str] = {}
        self._unsure: dict[int, Run] = {}
        """The low-confidence runs whose inputs go on to the fallback model, by request index."""

    def run(self) -> None:
        method = self._task.method
        for index, request in enumerate(self._requests):
            try:
                self._texts[index] = _input_of(request, method)
            except InputError as error:
                self._job.emit(Refused(error, index))
        if self._texts and method.is_classifier:
            self._classify(method)
        elif self._texts:
            self._ask(method, list(self._texts))
        if self._unsure and method.fallback:
            self._ask(method.fallback, list(self._unsure))

    def _classify(self, method: Method) -> None:
        server, clock, make_run = self._server, self._recorder.clock, self._recorder.run_maker(self._policy)
        encoder = server.encoders.open(self._job, server.tasks.model_of(self._task, method)) if method.model else None
        for index, text in self._texts.items():
            self._job.check_cancelled()
            classifier, created_at, cpu, began = self._task.classifier_for(text), datetime.now(UTC), CpuWatch(), clock()
            windows = encoder.windows(encoder.config.default_prompt + text) if encoder else [text.split()]
            features = encoder.encode(windows)[None] if encoder else word_counts([text])  # type: ignore[arg-type]
            (label,), (margin,) = classifier.predict(features)
            took_s, tokens = clock() - began, sum(map(len, windows))
            self._job.emit(Started(self._task.target, text, tokens, False, (), index))
            run = make_run(
                self._requests[index],
                encoder.runtime if encoder else Runtime(backend="numpy"),
                **dict.fromkeys(["error", "decode_tps", "prefill_tps"]),
                created_at=created_at,
                target=self._task.target,
                revision=encoder.revision if encoder else None,
                prompt=text,
                text=method.labels[label],
                settings=self._requests[index].settings,
                prompt_tokens=tokens,
                cached_tokens=0,
                completion_tokens=1,
                finish_reason="eos",
                queue_s=0.0,
                ttft_s=took_s,
                total_s=took_s,
                token_times_s=[took_s],
                contended=cpu.others_were_busy(),
                peak_memory_bytes=process_memory(),
                warnings=[],
            )
            self._conclude(index, method, run, float(margin))

    def _ask(self, method: Method, indices: list[int]) -> None:
        def relay(event: Event) -> None:
            index = indices[event.index]
            if isinstance(event, Finished):
                choices = (*event.choices, *filter(None, [event.end_choice]))
                score = log_odds(math.prod(choice.token.probability for choice in choices)) if choices else None
                run = event.run.model_copy(update={"text": method.answer_in(event.run.text)})
                self._conclude(index, method, run, score)
            elif isinstance(event, Started):
                if index not in self._unsure:
                    self._job.emit(replace(event, target=self._task.target, prompt=self._texts[index], index=index))
            elif not isinstance(event, Delta):
                self._job.emit(replace(event, index=index))
            elif self._streams(index):
                self._job.emit(replace(event, choices=(), index=index))

        requests = [self._request(method, index) for index in indices]
        self._server.router.generate(self._job.part(relay), requests, replace(self._policy, recorded=False))

    def _request(self, method: Method, index: int) -> Request:
        asked, text = self._requests[index], self._texts[index]
        request = method.request(
            text,
            self._task.examples_for(method, text),
            target=self._server.tasks.model_of(self._task, method),
            logprobs=None if method.is_remote else 0,
            images=asked.conversation()[-1].images,
            owner=asked.owner,
            reuse_key="task" if asked.reuse_key == "" else asked.reuse_key,  # so that fixed examples stay cached
            likely_replies=() if method.is_remote else method.likely_replies(),
        )
        given = asked.settings.model_dump(include=_FREE_SETTINGS, exclude_none=True)
        if "max_tokens" in given and (own := method.settings.max_tokens):  # both are limits, so both are kept
            given["max_tokens"] = min(given["max_tokens"], own)
        return request.model_copy(update={"settings": request.settings.replace(**given)})

    def _streams(self, index: int) -> bool:
        """Whether the reply can be streamed. It cannot if it may still be rewritten, passed on or withheld."""
        method = self._task.method
        return not (method.labels or method.threshold is not None or (method.shots and self._requests[index].owner))

    def _conclude(self, index: int, method: Method, run: Run, score: float | None) -> None:
        """Gives a run its confidence and ends it, unless the task is unsure and passes the input on."""
        request, ended = self._requests[index], run.finish_reason not in ("cancelled", "error")
        known = ended and (score is not None or method.calibration is not None)
        confidence = (method.calibration or Calibration()).confidence(score or 0.0) if known else None
        changes: dict[str, Any] = {"confidence": confidence}
        warnings = list(run.warnings)
        if method.revision and run.revision != method.revision and method.name != "lora":
            warnings.append(_MODEL_CHANGED)
        if first := self._unsure.get(index):
            changes |= {
                name: (first.total_s or 0) + time_s
                for name in ("ttft_s", "answer_ttft_s", "total_s")
                if (time_s := getattr(run, name)) is not None
            }
            warnings.append(_PASSED_ON)
        elif confidence is not None and confidence < (method.threshold or 0):
            if method.fallback:
                self._unsure[index] = run
                return
            message = f"The task gave no answer: it is {confidence:.0%} sure, and needs {method.threshold:.0%}."
            warnings.append(Notice(message, ABSTAINED, severity="info"))
            changes |= _NO_REPLY
        text = self._texts[index]
        if request.owner and not method.labels and _quotes(run, text, self._task.examples_for(method, text)):
            warnings.append(_WITHHELD)
            changes |= _NO_REPLY
        changes |= {"target": self._task.target, "prompt": text, "prompt_token_ids": [], "warnings": warnings}
        changes |= {"revision": self._task.digest, "owner": request.owner, "workload": request.workload}
        run = run.model_copy(update=changes)
        if not self._streams(index):
            times = tuple(run.token_times_s)
            self._job.emit(Delta(run.text, tuple(run.token_ids), times, index, (), run.reasoning, run.tool_calls))
        self._recorder.emit(self._job, self._policy, Finished(run, index))


def _input_of(request: Request, method: Method) -> str:
    """Returns the user's last message, and refuses whatever else the request sets, since the task has its own."""
    settings, turns = request.settings, request.conversation()
    given = [name for name in request.model_dump(exclude_defaults=True) if name not in _FREE_FIELDS]
    given += ["system"] * any(turn.role == "system" for turn in turns)
    own = method.settings.model_dump() | {"temperature": 0}
    given += [
        f"settings.{name}"
        for name, value in settings.model_dump(exclude_defaults=True).items()
        if name not in _FREE_SETTINGS and value != own[name]
    ]
    if given:
        raise InputError(
            f"A task has its own prompt and settings, so it cannot obey `{given[0]}`. Leave that out.", field=given[0]
        )
    if turns[-1].role != "user":
        raise InputError("A task answers the user's last message, and this conversation ends with another's.")
    if turns[-1].images and (method.is_classifier or method.raw):
        raise InputError("This task reads only text. Leave the picture out.", field="images")
    if method.is_classifier and (size := len(turns[-1].content)) > MAX_TEXT_CHARACTERS:
        raise InputError(f"The text has {size:,} characters, and a classifier reads {MAX_TEXT_CHARACTERS:,} at most.")
    return turns[-1].content


def _quotes(run: Run, text: str, shown: Sequence[Example]) -> bool:
    """Whether a reply repeats a stretch of a shown example's input that the user's own text does not hold."""
    written = " ".join([run.reasoning, run.text, *(call.arguments for call in run.tool_calls)])
    private = set[str]().union(*(_stretches(example.text) for example in shown)) - _stretches(text)
    return not private.isdisjoint(_stretches(written))


def _stretches(text: str) -> set[str]:
    """Returns every substring of _QUOTED_CHARACTERS characters, with case and white space normalised."""
    plain = re.sub(r"(?:\s|\\[nrt])+", " ", text).casefold()  # JSON spells a line break with a backslash
    return {plain[at : at + _QUOTED_CHARACTERS] for at in range(len(plain) - _QUOTED_CHARACTERS + 1)}
