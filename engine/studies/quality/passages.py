"""The tokens to score: the built-in texts, or the reference's own replies to the user's prompts."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from tokenpace.engine.core.errors import InputError, ModelError
from tokenpace.engine.core.events import Refused
from tokenpace.engine.core.policy import QUALITY
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.stream import Job
from tokenpace.engine.datasets.dialogue import Dialogue, converse
from tokenpace.engine.datasets.items import Item
from tokenpace.engine.datasets.reader import read_items
from tokenpace.engine.decoding.model import Lease
from tokenpace.engine.decoding.preparation import resolve_requests
from tokenpace.engine.models.placer import Placed
from tokenpace.engine.presets import built_in_texts
from tokenpace.engine.serving.local import LocalServer, Prepared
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
        prompts, turns = request.prompts, request.conversation
        if turns is not None:
            prompts = tuple(turns[: i + 1] for i, turn in enumerate(turns) if turn.role == "user")
        if prompts == ():
            raise InputError("There are no prompts to measure on. Add some, or use the built-in texts.")
        if prompts is None and request.file is None:
            self.total = len(built_in_texts("quality"))
        else:
            self._items = items = read_items(prompts, request.file, request.column)
            contents = items.survey()
            self.total, self.warnings = contents.replies, contents.notes

    def make(self, local: LocalServer, job: Job, reference: Placed) -> Iterator[Passage]:
        if self._items is None:
            yield from local.use(job, reference, _encode_built_in)
            return
        numbered, asked = enumerate(self._items, 1), 0
        while chunk := list(itertools.islice(numbered, PROMPTS_TOGETHER)):
            job.report("score", f"The reference is answering prompt {asked + 1:,} of {self.total:,}")
            yield from self._answer(local, job, reference, chunk)
            asked += sum(item.replies for _, item in chunk)
        if self._skipped > MAX_WARNINGS:
            self.warnings.append(f"{self._skipped - MAX_WARNINGS:,} more prompts were skipped.")

    def _answer(
        self, local: LocalServer, job: Job, reference: Placed, chunk: list[tuple[int, Item]]
    ) -> Iterator[Passage]:
        names, dialogues = [], []
        for number, item in chunk:
            try:
                dialogues.append(Dialogue(self._to_request(item, str(reference.option.target)), item.follow_ups))
                names.append(item.place(number))
            except InputError as error:
                self._skip(item.place(number), str(error))

        def generate(part: Job, requests: Sequence[Request]) -> None:
            local.generate(part, Prepared(reference, resolve_requests(requests, local.presets.load())), QUALITY)

        for position, _, outcome in converse(job, generate, dialogues):
            earlier = len(dialogues[position].earlier)
            name = f"{names[position]}, turn {earlier + 1}" if earlier else names[position]
            if isinstance(outcome, Refused):
                self._skip(name, str(outcome.error))
            elif outcome.run.error:
                raise ModelError(f"The reference failed on {name}. {outcome.run.error}")
            elif outcome.run.token_ids:
                yield Passage(name, outcome.run.prompt_token_ids, outcome.run.token_ids, outcome.run.images)
            else:
                self._skip(name, "The reference wrote nothing.")

    def _to_request(self, item: Item, target: str) -> Request:
        request = self._request
        return item.request(
            Settings(temperature=0, repetition_penalty=1, max_tokens=request.max_tokens),
            target=target,
            raw=request.raw,
            system=request.system,
            template=request.template,
            tokenizer=request.tokenizer,
            owner=request.owner,
        )

    def _skip(self, name: str, reason: str) -> None:
        self._skipped += 1
        if self._skipped <= MAX_WARNINGS:
            self.warnings.append(f"Skipped {name}: {reason}")


def _encode_built_in(lease: Lease) -> list[Passage]:
    tokenizer, limit = lease.model.tokenizer, lease.model.context_length
    encoded = {name: tokenizer.encode(text, True)[:limit] for name, text in built_in_texts("quality").items()}
    return [Passage(name, ids[:1], ids[1:]) for name, ids in encoded.items()]
