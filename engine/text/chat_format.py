"""A chat template with its switches set, and what is done for a template that lacks a part."""

import logging
import re
from dataclasses import dataclass, replace
from typing import Any, Self

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.request import Message
from tokenpace.engine.text.templates import TemplateRefusal, render_template
from tokenpace.engine.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# How the template of a model that thinks marks its thoughts: DeepSeek-R1's and Qwen's, gpt-oss's, and Magistral's.
_THOUGHT_MARKS = re.compile(r"</?think>|<\|channel\|>|\[THINK\]")


@dataclass(frozen=True)
class ChatFormat:
    template: str
    variables: dict[str, Any]

    @classmethod
    def of(cls, template: str, tokenizer: Tokenizer, think: bool | None) -> Self:
        """Refuses a thinking switch that the template would ignore."""
        chat = cls(template, dict(tokenizer.named_tokens))
        if think is None:
            return chat
        probe = [Message(role="user", content="a")]
        if chat._thinking(True)._render(probe) != chat._thinking(False)._render(probe):
            return chat._thinking(think)
        if think != bool(_THOUGHT_MARKS.search(template)):
            always = "never" if think else "always"
            raise InputError(f"This model {always} thinks: its template has no switch for that. Leave the setting out.")
        return chat

    def render(self, messages: list[Message]) -> tuple[str, list[str]]:
        """The text, and warnings."""
        if messages[0].role != "system" or len(messages) < 2 or messages[1].role != "user":
            return self._render(messages), []
        system, first, *rest = messages
        try:
            text = self._render(messages)
            # Some templates raise, and some skip the system message in silence.
            if self._shows_system(first):
                return text, []
        except TemplateRefusal:
            log.debug("The template refuses a system message", exc_info=True)
        folded = Message(role="user", content=f"{system.content}\n\n{first.content}")
        warning = "This template has no system role, so the system prompt was put in the first user turn."
        return self._render([folded, *rest]), [warning]

    def _thinking(self, on: bool) -> Self:
        """Under both names that templates have for the switch."""
        return replace(self, variables=self.variables | {"enable_thinking": on, "thinking": on})

    def _shows_system(self, first: Message) -> bool:
        """Whether the system message has any effect on the prompt."""
        return len({self._render([Message(role="system", content=probe), first]) for probe in "ab"}) > 1

    def _render(self, messages: list[Message]) -> str:
        return render_template(self.template, messages, self.variables)
