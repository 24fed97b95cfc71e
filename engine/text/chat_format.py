"""Applies a chat template to one request, and works around features that it lacks, such as a system role or tools."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.reply_format import ReplyFormat
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.core.tools import CALL_ID_LENGTH, ToolCall
from tokenpace.engine.text.control_tokens import ControlTokens
from tokenpace.engine.text.markers import CALLS, HERMES, MISTRAL, THINK, THOUGHTS
from tokenpace.engine.text.template_probe import REASONING_KEYS, SWITCHES, Turn, probe_template
from tokenpace.engine.text.tokenizer import Tokenizer

Beginning = Literal["undecided", "thought", "answer"]

_CUT = "\ue000cut here\ue000"
_TAG = re.compile(r"Message(\d+)Shown")
_SYSTEM_FOLDED = Notice(
    "This template has no system role, so the system prompt was put in the first user turn.",
    "system_prompt_folded",
    field="system",
    severity="info",
)
_PLAIN_TOOLS = Notice(
    "This chat template knows no tools that Tokenpace can read, so they are described in the system prompt. "
    "The model may not use them.",
    "plain_tools",
    field="tools",
)
_NO_EFFORT_LEVELS = Notice(
    "This model has no levels of reasoning effort. A thinking budget limits any model.",
    "no_effort_levels",
    field="settings.reasoning_effort",
)
_PLAIN_TOOL_INSTRUCTIONS = """You can use these tools:
{tools}

To use one, reply with:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>"""


class ChatFormat:
    """A chat template with one request's tools and thinking settings. Tokenise its prompts with `encode_quoted`."""

    def __init__(self, template: str, tokenizer: Tokenizer, request: Request, multimodal: bool = False) -> None:
        self._request, self._probe = request, probe_template(template, tokenizer.named_tokens, multimodal)
        probe, settings = self._probe, request.settings
        self._quote = ControlTokens(tokenizer, template).quote
        # Clients send an earlier thought back inside the assistant's text, and templates look for its markers there.
        self._markers = markers = THOUGHTS[probe.thoughts or THINK]
        self._quote_reply = ControlTokens(tokenizer, template, (markers.opener, markers.closer)).quote
        self._variables: dict[str, Any] = self._quote(request.template_arguments)
        self._warnings: list[Notice] = []
        if settings.think and not (probe.thoughts or probe.has_switch):
            raise InputError(
                "This model does not think on request: its chat template has no place for it. Leave thinking unset.",
                "cannot_think",
                field="settings.think",
            )
        if settings.think is not None and probe.has_switch:
            self._variables |= dict.fromkeys(SWITCHES, settings.think)
        if settings.reasoning_effort and probe.has_effort_levels:
            self._variables["reasoning_effort"] = settings.reasoning_effort
        elif settings.reasoning_effort:
            self._warnings.append(_NO_EFFORT_LEVELS)
        self._tools = () if request.tool_choice == "none" else request.tools
        uses_tools = self._tools or any(message.tool_calls or message.role == "tool" for message in request.messages)
        self._own_calls = probe.calls if uses_tools else None
        self._plain_tools = bool(uses_tools) and not self._own_calls
        if self._plain_tools:
            self._warnings.append(_PLAIN_TOOLS)
        elif self._tools:
            self._variables["tools"] = self._quote([tool.as_function() for tool in self._tools])

    @property
    def may_think(self) -> bool:
        return self._probe.may_think and self._request.settings.think is not False

    def render(self, messages: list[Message]) -> tuple[str, ReplyFormat, list[Notice]]:
        """Returns the prompt, how its reply is to be read, and warnings."""
        request, warnings = self._request, list(self._warnings)
        turns = self._with_one_system_turn(self._with_tools(self._turns(messages)), warnings)
        if request.continue_final_message:
            turns[-1] = turns[-1] | {"content": turns[-1]["content"] + _CUT}
        text = self._probe.render(turns, self._variables)
        if not text:
            message = "The chat template wrote nothing. It should loop over `messages`."
            raise InputError(message, "template_failed", field="template")
        warnings += self._left_out(turns, text)
        if request.continue_final_message:
            if _CUT not in text:
                message = "The chat template leaves the last message out, so it cannot be continued."
                raise InputError(message, "cannot_continue", field="continue_final_message")
            begun = messages[-1].content.lstrip()
            is_open = begun.startswith(self._markers.opening.rstrip()) and self._markers.closer not in begun
            return text.rpartition(_CUT)[0], self._reply_format("thought" if is_open else "answer"), warnings
        text, begins = self._with_thought(text)
        if request.must_call and self._own_calls in (None, HERMES) and (begins == "answer" or not self.may_think):
            text, begins = f"{text}{CALLS[HERMES].opener}\n", "answer"  # this is where the model expects its JSON
        return text, self._reply_format(begins), warnings

    def _reply_format(self, begins: Beginning) -> ReplyFormat:
        request = self._request
        return ReplyFormat(
            thoughts=self._probe.thoughts or THINK,  # a fine-tune can think without its template knowing
            begins=begins,
            calls=(self._own_calls or HERMES) if self._tools else None,
            tools=tuple(tool for tool in self._tools if request.forced_tool in (None, tool.name)),
            must_call=request.must_call,
            one_call=not request.parallel_tool_calls,
            may_close_unopened=self.may_think and request.settings.json_schema is None,
        )

    def _with_thought(self, text: str) -> tuple[str, Beginning]:
        """Opens or closes a thought at the end of the prompt, where the template did not do as the settings ask."""
        probe, request, think = self._probe, self._request, self._request.settings.think
        markers, trimmed = self._markers, text.rstrip()
        is_open = trimmed.endswith((markers.opening.rstrip(), probe.thought_start))
        if not (probe.thoughts or is_open):
            return text, "undecided"
        if trimmed.endswith(markers.closer):
            before = trimmed.removesuffix(markers.closer).rstrip()
            if think and before.endswith(markers.opener):  # the template has written an empty thought
                return before.removesuffix(markers.opener) + markers.opening, "thought"
            return text, "answer"
        if think is False and (is_open or not probe.has_switch):
            return text + ("" if is_open else markers.opening) + markers.ending, "answer"
        is_constrained = request.must_call or request.settings.json_schema is not None
        if think and not is_open and (is_constrained or (probe.prompted_thoughts and not probe.has_switch)):
            return text + markers.opening, "thought"
        return text, "thought" if is_open else "undecided"

    def _turns(self, messages: Sequence[Message]) -> list[Turn]:
        """Converts messages for the template, which decides whether an earlier thought is shown."""
        names = {call.id: call.name for message in messages for call in message.tool_calls}
        turns = []
        for message in messages:
            quote = self._quote_reply if message.role == "assistant" else self._quote
            turn: Turn = {"role": message.role, "content": quote(message.content), "pictures": len(message.images)}
            if message.reasoning:
                turn |= dict.fromkeys(REASONING_KEYS, self._quote(message.reasoning))
            if message.tool_calls:
                turn["tool_calls"] = [self._call(call) for call in message.tool_calls]
            if given := message.tool_call_id:
                turn |= {"tool_call_id": self._call_id(given), "name": names.get(given, "")}
            turns.append(turn)
        return turns

    def _call(self, call: ToolCall) -> dict[str, Any]:
        try:
            arguments = self._quote(json.loads(call.arguments))
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            message = "A tool call's arguments are not a JSON object. Send them back as the model wrote them."
            raise InputError(message, field="messages")
        function = {"name": call.name, "arguments": arguments}
        return {"type": "function", "id": self._call_id(call.id), "function": function}

    def _call_id(self, given: str) -> str:
        if self._own_calls != MISTRAL or re.fullmatch(f"[A-Za-z0-9]{{{CALL_ID_LENGTH}}}", given):
            return self._quote(given)
        return hashlib.sha256(given.encode()).hexdigest()[:CALL_ID_LENGTH]

    def _with_tools(self, turns: list[Turn]) -> list[Turn]:
        """Rewrites calls and results into the shapes that the template shows."""
        probe = self._probe
        if self._plain_tools:
            turns = _results_as_user_turns([_calls_as_text(turn, HERMES) for turn in turns])
            listed = "\n".join(json.dumps(self._quote(tool.model_dump()), ensure_ascii=False) for tool in self._tools)
            own = next((place for place, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
            described = {"role": "system", "content": _PLAIN_TOOL_INSTRUCTIONS.format(tools=listed)}
            return [*turns[:own], described, *turns[own:]] if self._tools else turns
        if not self._own_calls or not any("tool_calls" in turn for turn in turns):
            return turns
        if not probe.writes_calls:
            return [_calls_as_text(turn, self._own_calls) for turn in turns]
        if not probe.writes_text_beside_calls and probe.takes_two_assistant_turns:
            turns = list(_text_before_calls(turns))
        return turns if probe.writes_parallel_calls else list(_one_call_a_turn(turns))

    def _with_one_system_turn(self, turns: list[Turn], warnings: list[Notice]) -> list[Turn]:
        """Merges system turns into the first, except later ones that the template shows where they stand."""
        places = [place for place, turn in enumerate(turns) if turn["role"] == "system"]
        leading = [place for number, place in enumerate(places) if number == place]
        if not (merged := leading if places == leading or self._probe.shows_later_system else places):
            return turns
        system = "\n\n".join(turns[place]["content"] for place in merged)
        rest = [turn for place, turn in enumerate(turns) if place not in merged]
        first = next((place for place, turn in enumerate(rest) if turn["role"] == "user"), None)
        if first is None or self._probe.shows_system:
            return [{"role": "system", "content": system}, *rest]
        warnings.append(_SYSTEM_FOLDED)
        rest[first] = rest[first] | {"content": f"{system}\n\n{rest[first]['content']}"}
        return rest

    def _left_out(self, turns: list[Turn], text: str) -> list[Notice]:
        """Returns a warning that names the roles whose messages the template drops, if there are any."""
        doubtful = {place for place, turn in enumerate(turns) if turn["content"].strip()[-40:] not in text}
        if not doubtful:
            return []
        # The template may only have escaped or trimmed these messages, so it is tried again with plain tags.
        tagged = [turn | {"content": f"Message{n}Shown"} if n in doubtful else turn for n, turn in enumerate(turns)]
        shown = set(map(int, _TAG.findall(self._probe.render(tagged, self._variables))))
        if not (roles := sorted({turns[place]["role"] for place in doubtful - shown})):
            return []
        message = f"The chat template leaves out text of the {' and the '.join(roles)}, so the model does not see it."
        return [Notice(message, "template_drops_messages", field="template", severity="serious")]


def _calls_as_text(turn: Turn, call_format: str) -> Turn:
    write, turn = CALLS[call_format].write, dict(turn)
    if write and (calls := turn.pop("tool_calls", None)):
        written = write([call["function"] for call in calls])
        turn["content"] = "\n".join(filter(None, [turn["content"], written]))
    return turn


def _results_as_user_turns(turns: list[Turn]) -> list[Turn]:
    """Joins results to the user's next message, since many templates insist that user and assistant alternate."""
    joined: list[Turn] = []
    for previous, turn in zip([{}, *turns], turns, strict=False):
        if turn["role"] == "tool":
            said = f"The tool {turn.get('name') or 'that you called'} returned: {turn['content']}"
            turn = {"role": "user", "content": said, "pictures": turn["pictures"]}
        if turn["role"] == "user" and previous.get("role") == "tool":
            joined[-1]["content"] += f"\n{turn['content']}"
            joined[-1]["pictures"] += turn["pictures"]
        else:
            joined.append(turn)
    return joined


def _text_before_calls(turns: list[Turn]) -> Iterator[Turn]:
    for turn in turns:
        if "tool_calls" in turn and turn["content"]:
            yield {"role": "assistant", "content": turn["content"]}
            turn = turn | {"content": ""}
        yield turn


def _one_call_a_turn(turns: list[Turn]) -> Iterator[Turn]:
    """Spreads a turn's calls over several turns, each followed by its own result."""
    waiting = turns[::-1]
    while waiting:
        turn = waiting.pop()
        if len(calls := turn.get("tool_calls", ())) < 2:
            yield turn
            continue
        results = []
        while waiting and waiting[-1]["role"] == "tool":
            results.append(waiting.pop())
        for number, call in enumerate(calls):
            yield (turn if number == 0 else {"role": "assistant", "content": ""}) | {"tool_calls": [call]}
            if own := next((result for result in results if result.get("tool_call_id") == call["id"]), None):
                results.remove(own)
                yield own
        yield from results
