"""Finds out what a chat template can do, by rendering sample conversations and parsing the result back."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.reply_format import ReplyFormat
from tokenpace.engine.core.tools import Tool
from tokenpace.engine.text.markers import CALLS, HARMONY, THINK, THOUGHTS
from tokenpace.engine.text.reply_parser import Parts, ReplyParser
from tokenpace.engine.text.templates import TemplateTooCostly, compile_template, render_template

log = logging.getLogger(__name__)

Turn = dict[str, Any]
"""A message as transformers hands it to a template."""

SWITCHES = ("enable_thinking", "thinking")
"""Templates have both names for the variable that turns thinking on or off."""
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

_QUESTION, _THOUGHT, _ANSWER, _RESULT, _RULE = (f"Sample{word}" for word in ("Asks", "Muses", "Says", "Finds", "Rule"))
_ASKING = {"role": "user", "content": _QUESTION}
_ANSWERING = {"role": "assistant", "content": _ANSWER}
_ARGUMENTS = {"city": "Oslo", "code": "12", "days": 3}
_TOOL = Tool(
    name="sample_tool",
    description="Looks up a city.",
    parameters={
        "type": "object",
        "properties": {
            name: {"type": "string" if isinstance(value, str) else "integer", "description": name}
            for name, value in _ARGUMENTS.items()
        },
        "required": ["city"],
    },
)
_WITH_TOOL = {"tools": [_TOOL.as_function()]}
_ON, _OFF = (dict.fromkeys(SWITCHES, on) for on in (True, False))


def _calling(*cities: str, **fields: str) -> list[Turn]:
    """Returns an assistant's turn with a call for each city, and then their results."""
    functions = [{"name": _TOOL.name, "arguments": _ARGUMENTS | {"city": city}} for city in cities]
    calls = [{"type": "function", "id": f"call0000{n}", "function": each} for n, each in enumerate(functions)]
    results = [{"role": "tool", "content": _RESULT, "tool_call_id": call["id"], "name": _TOOL.name} for call in calls]
    return [{"role": "assistant", "content": "", "tool_calls": calls, **fields}, *results]


class TemplateProbe:
    """What one chat template does with thoughts, tools and system messages. Each fact is found out on first use."""

    def __init__(self, source: str, named_tokens: Mapping[str, str], multimodal: bool) -> None:
        compile_template(source)  # a syntax error is raised here, and not taken for a missing feature
        self._source, self._variables = source, dict[str, Any](named_tokens)
        self._in_parts = multimodal  # a vision model's template may take a message only as a list of parts
        self._in_parts = multimodal and f"'{_QUESTION}'" not in (text := self._try([_ASKING])) and _QUESTION in text
        if not self._try([_ASKING]):  # a template made only for tool use may loop over `tools` without a test
            self._variables["tools"] = []

    def render(self, turns: Sequence[Turn], variables: Mapping[str, Any]) -> str:
        """Renders turns whose `content` is text, and whose `pictures` is their number of pictures."""
        shaped = []
        for turn in map(dict, turns):
            pictures = turn.pop("pictures", 0)
            if self._in_parts and (pictures or turn["role"] != "tool"):
                turn["content"] = [*[{"type": "image"}] * pictures, {"type": "text", "text": turn["content"]}]
            shaped.append(turn)
        return render_template(self._source, shaped, {**self._variables, **variables})

    @cached_property
    def has_switch(self) -> bool:
        return self._try([_ASKING], _ON) != self._try([_ASKING], _OFF)

    @cached_property
    def has_effort_levels(self) -> bool:
        return len({self._try([_ASKING], {"reasoning_effort": effort}) for effort in ("low", "high")}) > 1

    @cached_property
    def prompted_thoughts(self) -> str | None:
        """The thought format that the template's prompt opens, closes or asks for, so the model is known to think."""
        prompts = " ".join(self._try([_ASKING], switch) for switch in ({}, _ON, _OFF))
        named = (name for name, markers in THOUGHTS.items() if markers.opener in prompts or markers.closer in prompts)
        return next((name for name in named if name != HARMONY), None)

    @cached_property
    def thought_start(self) -> str:
        """The text with which the template's prompt leaves a thought open. It can go on, as in "<think>Okay,"."""
        markers = THOUGHTS[self.prompted_thoughts or THINK]
        history = self._try([_ASKING], _ON | {"add_generation_prompt": False})
        _, opener, rest = self._try([_ASKING], _ON).removeprefix(history).rpartition(markers.opener)
        return (opener + rest).rstrip() if opener and markers.closer not in rest else markers.opener

    @cached_property
    def thoughts(self) -> str | None:
        """How this template marks a thought: as its prompt opens one, or else as it writes one from an earlier turn."""
        if self.prompted_thoughts:
            return self.prompted_thoughts
        thought = dict.fromkeys(REASONING_KEYS, _THOUGHT)
        for turn in (_ANSWERING | thought, _calling("Oslo", **thought)[0]):
            written = self._written(turn, _ON)
            for name in THOUGHTS if _THOUGHT in written else ():
                if _parsed(written, ReplyFormat(thoughts=name, begins="undecided")).reasoning.strip() == _THOUGHT:
                    return name
        return None

    @cached_property
    def may_think(self) -> bool:
        """Whether the model may think. One template can serve a thinking and a plain model, as LFM2.5's does."""
        if self.thoughts or self.has_switch:
            return True
        markers = THOUGHTS[THINK]
        earlier = {"role": "assistant", "content": f"{markers.opener}{_THOUGHT}{markers.closer}{_ANSWER}"}
        text = self._try([_ASKING, earlier, _ASKING, _ANSWERING, _ASKING])
        return text.count(_ANSWER) == 2 and (_THOUGHT not in text or text.count(markers.closer) > 1)

    @cached_property
    def shows_system(self) -> bool:
        """Whether a system message reaches the prompt. Some templates refuse it, and some skip it in silence."""
        return _RULE in self._try([{"role": "system", "content": _RULE}, _ASKING])

    @cached_property
    def shows_later_system(self) -> bool:
        rule = {"role": "system", "content": _RULE}
        return self._try([rule, _ASKING, _ANSWERING, rule, _ASKING]).count(_RULE) == 2

    @cached_property
    def calls(self) -> str | None:
        """The tool call format, or None unless the template shows tools and their results, and its calls parse."""
        prompt = self._try([_ASKING], _WITH_TOOL)
        if _TOOL.name not in prompt or _RESULT not in self._try([_ASKING, *_calling("Oslo")], _WITH_TOOL):
            return None
        if not self.writes_calls:
            announced = (name for name, each in CALLS.items() if each.announced_by and each.announced_by in prompt)
            return next(announced, None)
        written = self._written(_calling("Oslo")[0], _WITH_TOOL)
        # A format whose opener is there comes before one that would take the call for bare JSON.
        names = [name for name, markers in CALLS.items() if markers.opener in written] or ["llama"]
        for name in names:
            reply_format = ReplyFormat(thoughts=self.thoughts, calls=name, begins="undecided", tools=(_TOOL,))
            if [json.loads(call.arguments) for call in _parsed(written, reply_format).calls] == [_ARGUMENTS]:
                return name
        return None

    @cached_property
    def writes_calls(self) -> bool:
        return "Oslo" in self._try([_ASKING, *_calling("Oslo")], _WITH_TOOL)

    @cached_property
    def writes_parallel_calls(self) -> bool:
        text = self._try([_ASKING, *_calling("Oslo", "Lima")], _WITH_TOOL)
        return "Oslo" in text and "Lima" in text

    @cached_property
    def writes_text_beside_calls(self) -> bool:
        turns = _calling("Oslo", content=_ANSWER, **dict.fromkeys(REASONING_KEYS, _THOUGHT))
        return self._try([_ASKING, *turns, _ANSWERING, _ASKING], _WITH_TOOL).count(_ANSWER) == 2

    @cached_property
    def takes_two_assistant_turns(self) -> bool:
        turns = [_ASKING, _ANSWERING, *_calling("Oslo"), _ANSWERING, _ASKING]
        return self._try(turns, _WITH_TOOL).count(_ANSWER) == 2

    def _written(self, turn: Turn, variables: Mapping[str, Any]) -> str:
        """Returns what the model would have written for this turn: its rendering, less the header and the end."""
        as_history = {**variables, "add_generation_prompt": False}
        prompt = self._try([_ASKING], variables).rpartition(_QUESTION)[2]
        whole = self._try([_ASKING, turn], as_history).rpartition(_QUESTION)[2]
        end = self._try([_ASKING, _ANSWERING], as_history).partition(_ANSWER)[2].strip()
        shared = next(n for n in range(len(prompt), -1, -1) if whole.startswith(prompt[:n]))
        header = re.sub(r"<[^<>]*\Z", "", prompt[:shared])  # two different markers can begin alike
        return whole[len(header) :].rstrip().removesuffix(end)

    def _try(self, turns: Sequence[Turn], variables: Mapping[str, Any] | None = None) -> str:
        """Renders a sample. A template that fails on it gives no text."""
        try:
            return self.render(turns, variables or {})
        except TemplateTooCostly:
            raise
        except InputError:
            log.debug("The chat template does not take a sample conversation", exc_info=True)
            return ""


def _parsed(written: str, reply_format: ReplyFormat) -> Parts:
    parser = ReplyParser(reply_format, own_syntax_only=True)
    return parser.push(written) + parser.flush()


def probe_template(source: str, named_tokens: Mapping[str, str], multimodal: bool = False) -> TemplateProbe:
    """Returns this template's cached probe, so that its samples are rendered once and not for each request."""
    return _cached_probe(source, tuple(sorted(named_tokens.items())), multimodal)


@lru_cache(maxsize=32)
def _cached_probe(source: str, named_tokens: tuple[tuple[str, str], ...], multimodal: bool) -> TemplateProbe:
    return TemplateProbe(source, dict(named_tokens), multimodal)
