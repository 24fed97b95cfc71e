"""The tokens to score: the built-in texts, or the reference's own replies to the user's prompts."""

import itertools
from collections.abc import Iterable, Iterator

from tokenpace.engine.core.errors import InputError, ModelError
from tokenpace.engine.core.events import Event, Finished, Progress, Refused
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.stream import Job
from tokenpace.engine.decoding.model import Lease
from tokenpace.engine.decoding.preparation import resolve_requests
from tokenpace.engine.models.placer import Placed
from tokenpace.engine.presets import built_in_texts
from tokenpace.engine.serving.local import LocalServer, Prepared
from tokenpace.engine.studies.prompts.items import Item, to_item
from tokenpace.engine.studies.prompts.reader import PromptFile
from tokenpace.engine.studies.quality.spec import QualityRequest
from tokenpace.engine.studies.quality.tally import Passage

PROMPTS_TOGETHER = 4
MAX_WARNINGS = 10


class Passages:
    def __init__(self, request: QualityRequest) -> None:
        self._request = request
        self._skipped = 0
        self.warnings: list[str] = []
        self._items: Iterable[Item] | None = None
        if request.file is not None:
            self._items = file = PromptFile(request.file, column=request.column)
            self.warnings += file.notes
        elif request.prompts is not None:
            self._items = [to_item(prompt, None) for prompt in request.prompts]
        elif turns := request.conversation:
            self._items = [Item(None, messages=turns[: i + 1]) for i, turn in enumerate(turns) if turn.role == "user"]
        elif turns is not None:
            self._items = []
        # Counting reads the whole file, so that an ambiguous one is refused before any work.
        self.total = len(built_in_texts("quality")) if self._items is None else sum(1 for _ in self._items)
        if not self.total:
            raise InputError("There are no prompts to measure on. Add some, or use the built-in texts.")

    def make(self, local: LocalServer, job: Job, reference: Placed) -> Iterator[Passage]:
        if self._items is None:
            yield from local.use(job, reference, _encode_built_in)
            return
        numbered = enumerate(self._items, 1)
        while chunk := list(itertools.islice(numbered, PROMPTS_TOGETHER)):
            job.report("score", f"The reference is answering prompt {chunk[0][0]:,} of {self.total:,}")
            yield from self._answer(local, job, reference, chunk)
        if self._skipped > MAX_WARNINGS:
            self.warnings.append(f"{self._skipped - MAX_WARNINGS:,} more prompts were skipped.")

    def _answer(
        self, local: LocalServer, job: Job, reference: Placed, chunk: list[tuple[int, Item]]
    ) -> Iterator[Passage]:
        requests: dict[str, Request] = {}
        for number, item in chunk:
            name = f"line {item.line}" if item.line else f"prompt {number}"
            try:
                requests[name] = self._to_request(item, str(reference.option.target))
            except InputError as error:
                self._skip(name, str(error))
        outcomes: list[Finished | Refused] = []

        def note(event: Event) -> None:
            if isinstance(event, Finished | Refused):
                outcomes.append(event)
            elif isinstance(event, Progress):
                job.emit(event)

        if requests:
            resolved = resolve_requests(requests.values(), local.presets.load())
            local.generate(job.part(note), Prepared(reference, resolved), "quality")
        job.check_cancelled()
        for outcome in sorted(outcomes, key=lambda event: event.index):
            name = list(requests)[outcome.index]
            if isinstance(outcome, Refused):
                self._skip(name, str(outcome.error))
            elif outcome.run.error:
                raise ModelError(f"The reference failed on {name}. {outcome.run.error}")
            elif outcome.run.token_ids:
                yield Passage(name, outcome.run.prompt_token_ids, outcome.run.token_ids)
            else:
                self._skip(name, "The reference wrote nothing.")

    def _to_request(self, item: Item, target: str) -> Request:
        if item.problem:
            raise InputError(item.problem)
        request = self._request
        return Request(
            target=target,
            prompt=item.prompt,
            messages=item.messages,
            raw=request.raw,
            system=None if item.has_system else request.system,
            template=request.template,
            tokenizer=request.tokenizer,
            owner=request.owner,
            settings=Settings(temperature=0, repetition_penalty=1, max_tokens=request.max_tokens),
        )

    def _skip(self, name: str, reason: str) -> None:
        self._skipped += 1
        if self._skipped <= MAX_WARNINGS:
            self.warnings.append(f"Skipped {name}: {reason}")


def _encode_built_in(lease: Lease) -> list[Passage]:
    tokenizer, limit = lease.model.tokenizer, lease.model.context_length
    encoded = {name: tokenizer.encode(text, True)[:limit] for name, text in built_in_texts("quality").items()}
    return [Passage(name, ids[:1], ids[1:]) for name, ids in encoded.items()]
