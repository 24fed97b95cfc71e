"""One reply in the making: its sampler, its text and the reason it ends."""

from collections import deque
from collections.abc import Callable

from tokenpace.engine.backends.base import Logits
from tokenpace.engine.core.choices import Choice
from tokenpace.engine.core.events import Delta
from tokenpace.engine.core.run import FinishReason
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.decoding.alternatives import describe_choice
from tokenpace.engine.decoding.constraint import Constraint
from tokenpace.engine.decoding.sampler import Sampler
from tokenpace.engine.text.detokenizer import Detokenizer
from tokenpace.engine.text.prompt import Prompt
from tokenpace.engine.text.stops import StopFilter
from tokenpace.engine.text.tokenizer import Tokenizer


class Reply:
    def __init__(
        self,
        index: int,
        prompt: Prompt,
        settings: Settings,
        limit: int,
        end_tokens: frozenset[int],
        tokenizer: Tokenizer,
        emit: Callable[[Delta], None],
        forced: tuple[int, ...] = (),
        alternatives: int | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        self.index = index
        self.prompt = prompt
        self.settings = settings
        self.forced = forced
        self.choices: list[Choice] = []
        self._alternatives = alternatives
        self._constraint = constraint
        self._to_force = deque(forced)
        self._sampler = Sampler(settings, prompt.ids)
        self.token_ids: list[int] = []
        self.token_times_s: list[float] = []
        self.first_token_s: float | None = None
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None
        self._unknown_ids: set[int] = set()
        self.limit = limit
        self._end_tokens = end_tokens
        self._tokenizer = tokenizer
        self._emit = emit
        self._detokenizer = Detokenizer(tokenizer, prompt.ids)
        self._token_stops: StopFilter[tuple[int, ...]] = StopFilter(settings.stop_tokens, ())
        self._text_stops: StopFilter[str] = StopFilter(settings.stop, "")
        self._held_times_s: deque[float] = deque()
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def room(self) -> int:
        return self.limit - len(self.token_ids) - len(self._held_times_s)

    def warnings(self) -> list[str]:
        warnings = []
        if self._constraint and self.finish_reason == "length":
            warnings.append("The length limit cut the JSON short, so it may not be valid. Allow more tokens.")
        if self.finish_reason == "length" and self.limit < (self.settings.max_tokens or 0):
            warnings.append("The reply stopped because the model's context is full. Shorten the prompt or the chat.")
        if self._unknown_ids:
            listed = ", ".join(str(token) for token in sorted(self._unknown_ids)[:10])
            warnings.append(f"The model wrote token ids that its tokenizer lacks, so they have no text: {listed}.")
        if not self.text and self.finish_reason == "length":
            warnings.append("Nothing was generated but tokens that have no text.")
        elif not self.text and self.finish_reason in ("eos", "stop"):
            warnings.append("Nothing was generated: the reply ended before its first character.")
        return warnings

    def choose(self, logits: Logits) -> int:
        if self._to_force:
            token = self._to_force.popleft()
        else:
            token = self._sampler.sample(self._constraint.restrict(logits) if self._constraint else logits)
        if self._constraint:
            self._constraint.advance(token)
        self._sampler.remember(token)
        if self._alternatives is not None:
            self.choices.append(describe_choice(logits, token, self._tokenizer, self._alternatives))
        return token

    def accept(self, token: int, time_s: float) -> None:
        if self.first_token_s is None:
            self.first_token_s = time_s
        if token in self._end_tokens:
            return self.finish("eos")
        self._held_times_s.append(time_s)
        self._release(self._token_stops.push((token,)))
        if self._token_stops.stopped or self._text_stops.stopped:
            self.finish("stop")
        elif self._constraint and self._constraint.complete:
            self.finish("eos")
        elif not self.room:
            self.finish("length")

    def finish(self, reason: FinishReason, error: str | None = None) -> None:
        """Whatever was held back in case it began a stop turns out to be part of the reply."""
        self._release(self._token_stops.flush())
        if rest := self._text_stops.push(self._detokenizer.flush()) + self._text_stops.flush():
            self._pieces.append(rest)
            self._emit(Delta(rest, (), (), self.index))
        self.finish_reason = "stop" if self._text_stops.stopped and error is None else reason
        self.error = error

    def _release(self, tokens: tuple[int, ...]) -> None:
        for token in tokens:
            if self._text_stops.stopped:
                return
            if self._tokenizer.token(token) is None:
                self._unknown_ids.add(token)
            text = self._text_stops.push(self._detokenizer.push(token))
            time_s = self._held_times_s.popleft()
            choices = tuple(self.choices[len(self.token_ids) : len(self.token_ids) + 1])
            self.token_ids.append(token)
            self.token_times_s.append(time_s)
            self._pieces.append(text)
            self._emit(Delta(text, (token,), (time_s,), self.index, choices))
