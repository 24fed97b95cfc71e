"""A chat template set up for one request: its switches, its tools, and what is done where it lacks a part."""

import hashlib
import json
import logging
import re
from collections.abc import Sequence
from typing import Any, Literal

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.reply_format import ReplyFormat
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.core.tools import CALL_ID_LENGTH, Tool
from tokenpace.engine.text import plain_tools
from tokenpace.engine.text.markers import CALLS, HERMES, MISTRAL, THINK, THOUGHTS, calls_of, thoughts_of
from tokenpace.engine.text.templates import TemplateRefusal, render_template
from tokenpace.engine.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_QUESTION = Message(role="user", content="a")
_SWITCHES = ("enable_thinking", "thinking")  # templates have both names
_CUT = "\ue000cut here\ue000"
_FOLDED = "This template has no system role, so the system prompt was put in the first user turn."


class ChatFormat:
    """Making one refuses what the template would ignore."""

    def __init__(self, template: str, tokenizer: Tokenizer, request: Request, multimodal: bool = False) -> None:
        self._template, self._request = template, request
        self._variables: dict[str, Any] = {**tokenizer.named_tokens, **request.template_arguments}
        self._thoughts = thoughts_of(template)
        self._warnings: list[str] = []
        self._in_parts = multimodal and self._reads_parts()
        self._set_thinking()
        self._set_effort()
        self._tools = () if request.tool_choice == "none" else request.tools
        uses_tools = self._tools or any(message.tool_calls or message.role == "tool" for message in request.messages)
        self._own_calls = self._find_call_format() if uses_tools else None
        self._in_plain_words = bool(uses_tools) and not self._own_calls
        if self._in_plain_words:
            self._warnings.append(plain_tools.WARNING)
        elif self._tools:
            self._variables["tools"] = [tool.as_function() for tool in self._tools]

    def render(self, messages: list[Message]) -> tuple[str, ReplyFormat, list[str]]:
        """The prompt, how its reply is to be read, and warnings."""
        if self._in_plain_words:
            messages = plain_tools.in_plain_words(messages, self._tools)
        request = self._request
        if request.continue_final_message:
            last = messages[-1].model_copy(update={"content": messages[-1].content + _CUT})
            text, warnings = self._with_system([*messages[:-1], last])
            if _CUT not in text:
                raise InputError("The chat template leaves the last message out, so it cannot be continued.")
            return text.rpartition(_CUT)[0], self._reply_format("answer"), self._warnings + warnings
        text, warnings = self._with_system(messages)
        if not text:
            raise InputError("The chat template wrote nothing. It should loop over `messages`.")
        text, begins = self._with_thought(text)
        calls = self._own_calls or HERMES
        if request.must_call and calls == HERMES and (begins == "answer" or not self._thoughts):
            text, begins = f"{text}{CALLS[calls].opener}\n", "answer"  # where the model expects its JSON
        return text, self._reply_format(begins), self._warnings + warnings

    def _reply_format(self, begins: Literal["undecided", "thought", "answer"]) -> ReplyFormat:
        request = self._request
        return ReplyFormat(
            thoughts=self._thoughts or THINK,  # a fine-tune can think without its template knowing
            begins=begins,
            calls=(self._own_calls or HERMES) if self._tools else None,
            tools=tuple(tool for tool in self._tools if request.forced_tool in (None, tool.name)),
            must_call=request.must_call,
            one_call=not request.parallel_tool_calls,
        )

    def _with_thought(self, text: str) -> tuple[str, Literal["undecided", "thought", "answer"]]:
        """A model with no switch is kept from thinking by an empty thought."""
        if not self._thoughts:
            return text, "undecided"
        markers, think = THOUGHTS[self._thoughts], self._request.settings.think
        if text.rstrip().endswith(markers.closer):
            return text, "answer"
        is_open = text.rstrip().endswith(markers.opening.rstrip())
        if think is False and not self._has_switch:
            return text + ("" if is_open else markers.opening) + markers.ending, "answer"
        is_constrained = self._request.must_call or self._request.settings.json_schema is not None
        if think and not is_open and (is_constrained or not self._has_switch):
            return text + markers.opening, "thought"
        return text, "thought" if is_open else "undecided"

    def _set_thinking(self) -> None:
        think = self._request.settings.think
        self._has_switch = think is not None and self._heeds(*(dict.fromkeys(_SWITCHES, on) for on in (True, False)))
        if self._has_switch:
            self._variables |= dict.fromkeys(_SWITCHES, think)
        elif think and not self._thoughts:
            raise InputError("This model does not think: its chat template has no place for it. Leave thinking off.")

    def _set_effort(self) -> None:
        if (effort := self._request.settings.reasoning_effort) is None:
            return
        if self._heeds({"reasoning_effort": "low"}, {"reasoning_effort": "high"}):
            self._variables["reasoning_effort"] = effort
        else:
            self._warnings.append("This model has no levels of reasoning effort. A thinking budget limits any model.")

    def _find_call_format(self) -> str | None:
        """None unless the template both shows tools and calls them in a way that can be read."""
        calls = calls_of(self._template)
        return calls if calls and self._heeds(*({"tools": [Tool(name=name).as_function()]} for name in "ab")) else None

    def _reads_parts(self) -> bool:
        """A vision model's own template takes a message as a list of parts, and some take nothing else."""
        parts = [{"type": "text", "text": _CUT}]
        try:
            return _CUT in render_template(self._template, [{"role": "user", "content": parts}], self._variables)
        except InputError:  # a list that is printed whole has the probe escaped, and one that is added to text fails
            log.debug("The template refuses a message in parts", exc_info=True)
            return False

    def _heeds(self, one: dict[str, Any], other: dict[str, Any]) -> bool:
        """Whether the difference between two sets of variables reaches the prompt."""
        return self._render([_QUESTION], one) != self._render([_QUESTION], other)

    def _with_system(self, messages: list[Message]) -> tuple[str, list[str]]:
        if messages[0].role != "system" or len(messages) < 2 or messages[1].role != "user":
            return self._render(messages), []
        system, first, *rest = messages
        try:
            text = self._render(messages)
            # Some templates raise, and some skip the system message in silence.
            if len({self._render([Message(role="system", content=probe), _QUESTION]) for probe in "ab"}) > 1:
                return text, []
        except TemplateRefusal:
            log.debug("The template refuses a system message", exc_info=True)
        folded = first.model_copy(update={"content": f"{system.content}\n\n{first.content}"})
        return self._render([folded, *rest]), [_FOLDED]

    def _render(self, messages: Sequence[Message], more: dict[str, Any] | None = None) -> str:
        names = {call.id: call.name for message in messages for call in message.tool_calls}
        turns = [self._turn(message, names) for message in messages]
        return render_template(self._template, turns, self._variables | (more or {}))

    def _turn(self, message: Message, called: dict[str, str]) -> dict[str, Any]:
        """As transformers gives it to a template. The template decides whether an earlier thought is shown."""
        turn: dict[str, Any] = {"role": message.role, "content": message.content}
        if self._in_parts and (message.images or message.role != "tool"):
            turn["content"] = [*({"type": "image"} for _ in message.images), {"type": "text", "text": message.content}]
        if message.reasoning:
            turn |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning)
        if message.tool_calls:
            turn["tool_calls"] = [
                {
                    "type": "function",
                    "id": self._call_id(call.id),
                    "function": {"name": call.name, "arguments": _arguments(call.arguments)},
                }
                for call in message.tool_calls
            ]
        if message.tool_call_id:
            turn |= {"tool_call_id": self._call_id(message.tool_call_id), "name": called.get(message.tool_call_id, "")}
        return turn

    def _call_id(self, given: str) -> str:
        if self._own_calls != MISTRAL or re.fullmatch(f"[A-Za-z0-9]{{{CALL_ID_LENGTH}}}", given):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:CALL_ID_LENGTH]


def _arguments(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise InputError("A tool call's arguments are not JSON. Send them back as the model wrote them.") from None
