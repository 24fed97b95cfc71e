"""Turns a request into the exact tokens that the model reads."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from tokenpace.engine.core.errors import ContextLengthError, InputError
from tokenpace.engine.core.images import Image
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.reply_format import ReplyFormat
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.core.units import count
from tokenpace.engine.text.chat_format import ChatFormat
from tokenpace.engine.text.control_tokens import ControlTokens, encode_quoted
from tokenpace.engine.text.image_tokens import ImageSpan, ImageTokens
from tokenpace.engine.text.tokenizer import Tokenizer

_NO_TEMPLATE = Notice(
    "This model has no chat template, so it continues the text as it is. Choose a template to chat.",
    "no_chat_template",
    field="template",
)
_BLOCK_SHARE = 0.25
_SAMPLE_CHARACTERS, _TOKENS_AROUND_A_MESSAGE = 2000, 4
_ALWAYS_COUNTED_CHARACTERS, _CHARACTERS_PER_TOKEN = 100_000, 5
_TOKENS_AT_A_CUT = 64  # cutting a text can split its last word differently


class _PartialIds(list[int]):
    """The ids of only the start of a text, which is enough to show that the whole does not fit."""


@dataclass
class Prompt:
    """The tokens that a model is about to read, and how its reply is to be parsed."""

    text: str
    """The prompt as decoded from `ids`, so it shows whatever the tokenizer added or lost."""
    ids: list[int]
    warnings: list[Notice] = field(default_factory=list)
    reply_format: ReplyFormat = field(default_factory=ReplyFormat)
    images: tuple[Image, ...] = ()
    spans: tuple[ImageSpan, ...] = ()
    preparing_s: float = 0.0
    """The time that it took to resize and tile the pictures."""
    may_think: bool = False
    """Whether the model may think before it answers, so that its reply needs more room."""

    def with_images(self, tokens: ImageTokens, images: Sequence[Image]) -> "Prompt":
        spans, warnings = tokens.locate(self.ids, images), self.warnings + tokens.warnings(images)
        return replace(self, spans=spans, warnings=warnings, preparing_s=tokens.preparing_s)


@dataclass(frozen=True)
class PromptBuilder:
    """Builds one model's prompts, and keeps them within its context length."""

    tokenizer: Tokenizer
    context_length: int | None
    start_token: int | None
    multimodal: bool = False
    image_tokens: ImageTokens | None = None
    """This is set only for a request that has pictures."""

    def build(self, request: Request, template: str | None, max_tokens: int, may_drop_turns: bool = True) -> Prompt:
        """Builds a request's prompt. A chat that fits is sent whole, however little room that leaves for the reply."""
        chat, limit = self._chat_format(request, template), self.context_length or math.inf
        if request.prompt_ids:
            prompt = self._given(request.prompt_ids)
        else:
            prompt = self._render(request.conversation(), request.raw, chat)
        if len(prompt.ids) >= limit and may_drop_turns and not request.raw:
            # Leave room for the reply, but never give it more than half of the context at the chat's cost.
            prompt = self._drop_oldest_turns(request, chat, limit - min(max_tokens, limit // 2)) or prompt
        if len(prompt.ids) >= limit:
            over = "over " if isinstance(prompt.ids, _PartialIds) else ""
            raise ContextLengthError(
                f"The prompt has {over}{len(prompt.ids):,} tokens, and the model's context holds "
                f"{limit:,} including the reply. Shorten it, or choose a model with a longer context."
            )
        if 2 * len(prompt.ids) >= limit:
            message = f"The prompt fills half of the context or more: {len(prompt.ids):,} of {limit:,} tokens."
            prompt.warnings.append(Notice(message, "context_half_full", severity="info"))
        return prompt.with_images(self.image_tokens, prompt.images) if self.image_tokens and prompt.images else prompt

    def _chat_format(self, request: Request, template: str | None) -> ChatFormat | None:
        if request.raw:
            return None
        if template is None and (request.tools or request.settings.think or request.template_arguments):
            message = "Tools and thinking need a chat template, and this model has none. Choose one."
            raise InputError(message, "no_chat_template", field="template")
        if template is None and request.all_images:
            message = "Pictures need a chat template, and this model has none. Choose its instruct version."
            raise InputError(message, "no_chat_template", field="target")
        return None if template is None else ChatFormat(template, self.tokenizer, request, self.multimodal)

    def _given(self, ids: tuple[int, ...]) -> Prompt:
        if (unknown := next((token for token in set(ids) if self.tokenizer.token(token) is None), None)) is not None:
            raise InputError(f"This model's tokenizer has no token with id {unknown}. Check the prompt's token ids.")
        return self._prompt(list(ids), [])

    def _drop_oldest_turns(self, request: Request, chat: ChatFormat | None, room: float) -> Prompt | None:
        """Drops several turns at once, so that the next prompts begin alike and the prefix cache serves them."""
        messages = request.conversation()
        starts = [i for i, message in enumerate(messages) if message.role == "user"][1:]
        if not starts:
            return None

        def starting_at(start: int) -> Prompt:
            system = [message for message in messages[:start] if message.role == "system"]
            return self._render(system + messages[start:], False, chat)

        cuts = [*self._block_starts(messages, starts), starts[-1]]
        start = cuts[bisect_left(cuts[:-1], True, key=lambda start: len(starting_at(start).ids) <= room)]
        prompt = starting_at(start)
        dropped = request.turns()[: start - bool(request.system)]
        files = ", ".join(file.name for message in dropped for file in message.files)
        message = (
            f"The chat is too long for the model's context of {self.context_length:,} tokens, so the oldest "
            f"{count(starts.index(start) + 1, 'turn')} had to be left out{f', with {files}' if files else ''}."
        )
        prompt.warnings.append(Notice(message, "turns_dropped", severity="serious"))
        return prompt

    def _block_starts(self, messages: list[Message], starts: list[int]) -> Iterator[int]:
        """Yields the turns to cut at, about a quarter of the context apart. Adding turns does not move these cuts."""
        sample = "".join(message.content for message in messages[: starts[0]])[:_SAMPLE_CHARACTERS] or "a"
        per_character = len(self.tokenizer.encode(sample, False)) / len(sample)
        sizes = (message.characters * per_character + _TOKENS_AROUND_A_MESSAGE for message in messages)
        block_tokens = (self.context_length or 1) * _BLOCK_SHARE
        blocks = [int(tokens // block_tokens) for tokens in itertools.accumulate(sizes, initial=0.0)]
        return (start for before, start in itertools.pairwise([0, *starts]) if blocks[start] > blocks[before])

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Tokenises a text only until it is known not to fit, since tokenising holds up every other reply."""
        length = max(_ALWAYS_COUNTED_CHARACTERS, _CHARACTERS_PER_TOKEN * (self.context_length or len(text)))
        while length < len(text):
            ids = encode_quoted(self.tokenizer, text[:length], add_special_tokens)
            if self.context_length and len(ids) > self.context_length + _TOKENS_AT_A_CUT:
                return _PartialIds(ids)
            length *= 2
        return encode_quoted(self.tokenizer, text, add_special_tokens)

    def _render(self, messages: list[Message], raw: bool, chat: ChatFormat | None) -> Prompt:
        if raw:
            return self._prompt(self._plain("".join(message.content for message in messages)), [])
        if chat is None:
            text = ControlTokens(self.tokenizer).quote("\n\n".join(message.content for message in messages))
            return self._prompt(self._plain(text), [_NO_TEMPLATE])
        text, reply_format, warnings = chat.render(messages)
        images, whole = tuple(image for message in messages for image in message.images), True
        if self.image_tokens:
            text, whole = self.image_tokens.expand(text, images, self.context_length)
        # A template writes its own special tokens, so the tokenizer must add none.
        ids = self._single_bos(self._encode(text, False))
        ids = ids if whole else _PartialIds(ids)
        may_think = chat.may_think if reply_format.begins == "undecided" else reply_format.begins == "thought"
        return replace(self._prompt(ids, warnings), reply_format=reply_format, images=images, may_think=may_think)

    def _prompt(self, ids: list[int], warnings: list[Notice]) -> Prompt:
        return Prompt(self.tokenizer.decode(ids, with_special=True), ids, warnings)

    def _plain(self, text: str) -> list[int]:
        if ids := self._single_bos(self._encode(text, True)) if text else []:
            return ids
        if self.start_token is None:
            raise InputError("This model has no start or end-of-text token to sample from. Give it a prompt.")
        return [self.start_token]

    def _single_bos(self, ids: list[int]) -> list[int]:
        bos = self.tokenizer.named_id("bos_token")
        return type(ids)(ids[1:]) if ids[:2] == [bos, bos] else ids
