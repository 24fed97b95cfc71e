"""A reply while it is generated: its sampler, its text so far, and why it ends."""

from collections import deque
from collections.abc import Callable

from tokenpace.engine.backends.base import Logits
from tokenpace.engine.core.events import Choice, Delta
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.run import FinishReason
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.decoding.model import LoadedModel
from tokenpace.engine.decoding.sampler import Sampler
from tokenpace.engine.decoding.scoring import describe_choice, describe_first_token
from tokenpace.engine.decoding.steering import Steering
from tokenpace.engine.text.prompt import Prompt
from tokenpace.engine.text.reply_parser import StopFilter
from tokenpace.engine.text.reply_text import ReplyText

_LENGTH = "settings.max_tokens"
CUT_IN_THOUGHT = Notice(
    "The length limit came while the model was thinking. Allow more, or set a thinking budget.",
    "cut_in_thought",
    field=_LENGTH,
    severity="serious",
)
JSON_CUT = Notice(
    "The length limit cut the JSON short, so it may not be valid. Allow more tokens.",
    "json_cut",
    field=_LENGTH,
    severity="serious",
)
_CONTEXT_FULL = Notice(
    "The reply stopped because the model's context is full. Shorten the prompt or the chat.",
    "context_full",
    severity="serious",
)
_THOUGHT_CUT = Notice(
    "The thinking budget was spent, so the model was made to answer.",
    "thinking_budget_spent",
    field="settings.thinking_tokens",
)
_NO_TEXT = Notice("Nothing was generated but tokens that have no text.", "empty_reply", severity="serious")
_EMPTY = Notice("Nothing was generated: the reply ended before its first character.", "empty_reply", severity="serious")


class ReplyWriter:
    """Draws a reply's tokens and emits them. `settings` are the request's, with the model's own filled in."""

    def __init__(
        self,
        model: LoadedModel,
        request: Request,
        prompt: Prompt,
        settings: Settings,
        limit: int,
        forced: tuple[int, ...],
        index: int,
        emit: Callable[[Delta], None],
    ) -> None:
        self.request, self.prompt, self.settings = request, prompt, settings
        self.limit, self.forced, self.index = limit, forced, index
        self.content = ReplyText(model.tokenizer, prompt, settings.stop)
        self.choices: list[Choice] = []
        self.end_choice: Choice | None = None
        self.token_ids: list[int] = []
        self.token_times_s: list[float] = []
        self.first_token_s: float | None = None
        self.first_answer_s: float | None = None
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None
        self._emit = emit
        self._tokenizer = model.tokenizer
        self._to_force = deque(forced)
        self._sampler = Sampler(settings, prompt.ids)
        self.steering = Steering(model, settings, prompt.reply_format, self.content.parser)
        self._token_stops: StopFilter[tuple[int, ...]] = StopFilter(settings.stop_tokens, ())
        self._held_times_s: deque[float] = deque()
        self._prompt_choices: list[Choice] = []

    @property
    def room(self) -> int:
        return self.limit - len(self.token_ids) - len(self._held_times_s)

    def warnings(self) -> list[str]:
        """Returns the notices about how the reply ended."""
        content, cut = self.content, self.finish_reason == "length" and self.limit > 0
        applies = {
            CUT_IN_THOUGHT: cut and content.parser.thinking,
            JSON_CUT: cut and not content.parser.thinking and self.steering.has_schema,
            _CONTEXT_FULL: cut and self.limit < (self.settings.max_tokens or 0),
            _THOUGHT_CUT: self.steering.cut_the_thought,
            _NO_TEXT: content.is_empty and cut,
            _EMPTY: content.is_empty and self.finish_reason in ("eos", "stop"),
        }
        return [*(notice for notice, is_so in applies.items() if is_so), *content.warnings()]

    def score_prompt(self, start: int, logits: Logits) -> None:
        """Records the probabilities of the prompt's tokens, given the logits after each token from `start` on."""
        following = self.prompt.ids[start + 1 :]
        self._prompt_choices += [self._describe(row, token) for row, token in zip(logits, following, strict=False)]
        if len(logits) > len(following):
            first = describe_first_token(self.prompt.ids[0], self._tokenizer)
            self._emit(Delta("", (), (), self.index, prompt_choices=(first, *self._prompt_choices)))

    def choose(self, logits: Logits) -> int:
        if not self._to_force:
            self._to_force += self.steering.ending_of_thought(self.content.reasoning_tokens)
        token = self._to_force.popleft() if self._to_force else self._sampler.sample(self.steering.restrict(logits))
        self.steering.advance(token)
        self._sampler.remember(token)
        if self.request.logprobs is not None:
            self.choices.append(self._describe(logits, token))
        return token

    def accept(self, token: int, time_s: float) -> None:
        if self.first_token_s is None:
            self.first_token_s = time_s
        if token in self.steering.end_tokens:
            self.end_choice = self.choices[-1] if self.choices else None
            return self.finish("eos")
        self._held_times_s.append(time_s)
        self._release((token,) if self.content.parser.thinking else self._token_stops.push((token,)))
        if self._token_stops.stopped or self.content.stopped:
            self.finish("stop")
        elif self.steering.complete or self.content.has_its_one_call:
            self.finish("eos")
        elif not self.room:
            self.finish("length")

    def finish(self, reason: FinishReason, error: str | None = None) -> None:
        """Ends the reply, and releases any text that was held back in case it began a stop text or a marker."""
        self._release(self._token_stops.flush())
        piece = self.content.flush()
        if piece.text or piece.reasoning or piece.calls:
            self._emit(Delta(piece.text, (), (), self.index, (), piece.reasoning, piece.calls, piece.written))
        if self.first_answer_s is None and (piece.written or piece.calls or not self.content.reasoning_tokens):
            self.first_answer_s = self.token_times_s[-1] if self.content.reasoning_tokens else self.first_token_s
        self.finish_reason = "stop" if self.content.stopped and error is None else reason
        self.error = error

    def _release(self, tokens: tuple[int, ...]) -> None:
        for token in tokens:
            if self.content.stopped:
                return
            piece, time_s = self.content.push(token), self._held_times_s.popleft()
            self.steering.follow_parser()
            if self.first_answer_s is None and self.content.reasoning_tokens and self.content.is_answering:
                self.first_answer_s = time_s
            choices = tuple(self.choices[len(self.token_ids) : len(self.token_ids) + 1])
            self.token_ids.append(token)
            self.token_times_s.append(time_s)
            self._emit(
                Delta(piece.text, (token,), (time_s,), self.index, choices, piece.reasoning, piece.calls, piece.written)
            )

    def _describe(self, logits: Logits, token: int) -> Choice:
        return describe_choice(logits, token, self._tokenizer, self.request.logprobs or 0)
