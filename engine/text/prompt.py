"""From a request to the exact tokens that the model reads."""

from bisect import bisect_left
from dataclasses import dataclass, field

from tokenpace.engine.core.errors import ContextLengthError, InputError
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.core.units import count
from tokenpace.engine.text.templates import TemplateRefusal, render_template
from tokenpace.engine.text.tokenizer import Tokenizer


@dataclass
class Prompt:
    text: str
    ids: list[int]
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class PromptBuilder:
    tokenizer: Tokenizer
    context_length: int | None
    start_token: int | None

    def build(self, request: Request, template: str | None, max_tokens: int, may_drop_turns: bool = True) -> Prompt:
        """A chat that fits is sent whole, however little room that leaves for the reply."""
        messages = request.conversation()
        prompt = self._render(messages, request.raw, template)
        if self.context_length is None:
            return prompt
        if len(prompt.ids) >= self.context_length and may_drop_turns and not request.raw:
            # Leave room for the reply, but never give it more than half of the context at the chat's cost.
            room = self.context_length - min(max_tokens, self.context_length // 2)
            prompt = self._drop_oldest_turns(messages, template, room) or prompt
        if len(prompt.ids) >= self.context_length:
            raise ContextLengthError(
                f"The prompt has {len(prompt.ids):,} tokens, and the model's context holds "
                f"{self.context_length:,} including the reply. Shorten it, or choose a model with a longer context."
            )
        if 2 * len(prompt.ids) >= self.context_length:
            prompt.warnings.append(
                f"The prompt fills half of the context or more: {len(prompt.ids):,} of {self.context_length:,} tokens."
            )
        return prompt

    def _drop_oldest_turns(self, messages: list[Message], template: str | None, room: int) -> Prompt | None:
        starts = [i for i, message in enumerate(messages) if message.role == "user"][1:]
        if not starts:
            return None

        def starting_at(start: int) -> Prompt:
            system = [message for message in messages[:start] if message.role == "system"]
            return self._render(system + messages[start:], False, template)

        first_fit = bisect_left(starts, True, key=lambda start: len(starting_at(start).ids) <= room)
        turns = min(first_fit + 1, len(starts))
        prompt = starting_at(starts[turns - 1])
        prompt.warnings.append(
            f"The chat is too long for the model's context of {self.context_length:,} tokens, "
            f"so the oldest {count(turns, 'turn')} had to be left out."
        )
        return prompt

    def _render(self, messages: list[Message], raw: bool, template: str | None) -> Prompt:
        if raw:
            return self._plain("".join(message.content for message in messages))
        if template is None:
            prompt = self._plain("\n\n".join(message.content for message in messages))
            prompt.warnings.append(
                "This model has no chat template, so it continues the text as it is. Choose a template to chat."
            )
            return prompt
        text, warnings = self._apply(template, messages)
        if not text:
            raise InputError("The chat template wrote nothing. It should loop over `messages`.")
        # A template writes its own special tokens, so the tokenizer must add none.
        return Prompt(text, self._single_bos(self.tokenizer.encode(text, False)), warnings)

    def _apply(self, template: str, messages: list[Message]) -> tuple[str, list[str]]:
        named_tokens = self.tokenizer.named_tokens
        if messages[0].role != "system" or len(messages) < 2 or messages[1].role != "user":
            return render_template(template, messages, named_tokens), []
        system, first, *rest = messages
        try:
            text = render_template(template, messages, named_tokens)
            # Some templates raise, and some skip the system message in silence.
            if self._shows_system(template, first):
                return text, []
        except TemplateRefusal:
            pass
        folded = Message(role="user", content=f"{system.content}\n\n{first.content}")
        warning = "This template has no system role, so the system prompt was put in the first user turn."
        return render_template(template, [folded, *rest], named_tokens), [warning]

    def _shows_system(self, template: str, first: Message) -> bool:
        """Whether the system message has any effect on the prompt."""
        texts = {
            render_template(template, [Message(role="system", content=probe), first], self.tokenizer.named_tokens)
            for probe in "ab"
        }
        return len(texts) > 1

    def _plain(self, text: str) -> Prompt:
        ids = self._single_bos(self.tokenizer.encode(text, True)) if text else []
        if ids:
            return Prompt(text, ids)
        if self.start_token is None:
            raise InputError("This model has no start or end-of-text token to sample from. Give it a prompt.")
        return Prompt(text, [self.start_token])

    def _single_bos(self, ids: list[int]) -> list[int]:
        bos = self.tokenizer.named_id("bos_token")
        return ids[1:] if ids[:2] == [bos, bos] else ids
