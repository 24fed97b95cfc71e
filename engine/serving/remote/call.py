"""Translates a request into the OpenAI protocol, and adapts it to what a particular server accepts."""

import contextlib
import json
import re
from typing import Any

from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.policy import RunPolicy
from tokenpace.engine.core.reply_format import ReplyFormat
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.settings import DEFAULT_MAX_TOKENS, Settings, new_seed
from tokenpace.engine.core.target import Target
from tokenpace.engine.serving.remote.failures import NotServed

Dialect = dict[str, int]
"""Maps a setting to which of its spellings a server accepts, by index: `max_tokens` or `max_completion_tokens`, say."""

_STANDARD = (
    *("max_tokens", "temperature", "top_p", "seed", "stop", "presence_penalty", "frequency_penalty"),
    *("logit_bias", "reasoning_effort", "json_schema", "think"),
)
_EXTENSIONS = ("top_k", "min_p", "repetition_penalty", "ignore_eos")
_LLAMA_CPP = "llamacpp"
_KNOWN_SERVERS = (_LLAMA_CPP, "vllm", "tokenpace")  # these take a seed and the extensions
_LOCAL_REQUEST_FIELDS = ("template", "tokenizer", "threads", "logprobs", "score_prompt")
_ALWAYS_REQUIRED = {"json_schema", "max_tokens"}
# Tokenpace adds these two parts itself, so each can be dropped: its last spelling is empty.
_USAGE, _EARLIER_THOUGHTS = "usage", "earlier thoughts"
# A server's error may name a setting by one of its nested fields.
_INNER_FIELDS = {"json_schema": "json_schema", "think": "enable_thinking", _USAGE: "include_usage"}
_FORBIDS_UNKNOWN_FIELDS = re.compile(r"Extra inputs|extra_forbidden")


class RemoteCall:
    """Builds the body of one request. It holds only what the caller set, and what the server is known to take."""

    def __init__(self, request: Request, policy: RunPolicy) -> None:
        self.request = request
        self.target = Target.parse(request.target)
        self.path = "/completions" if request.raw else "/chat/completions"
        self.dialect: Dialect = {}
        self._fresh = not policy.remote_reuse or request.reuse_key is None
        self._server = ""
        self._rejections: list[Notice] = []
        asked = request.settings.model_dump(exclude_defaults=True)
        self._sent = {name: asked.pop(name) for name in (*_STANDARD, *_EXTENSIONS) if name in asked}
        self._required = self._sent.keys() - policy.optional_settings
        if not policy.strict:
            self._required &= _ALWAYS_REQUIRED
        if request.raw:  # the protocol's default for a completion is 16 tokens
            self._sent.setdefault("max_tokens", DEFAULT_MAX_TOKENS)
        if asked.get("speculate") is False:  # there is no speculative decoding on this side
            del asked["speculate"]
        given = request.model_dump(include=set(_LOCAL_REQUEST_FIELDS), exclude_defaults=True)
        self._unsent = [*asked, *(name for name in _LOCAL_REQUEST_FIELDS if name in given)]
        if policy.strict and (refused := [name for name in self._unsent if name not in policy.optional_settings]):
            message = f"A remote target cannot use {', '.join(refused)}. Leave that out."
            raise NotServed(message, "setting_rejected", field=_field_of(refused[0]))
        messages = [message.model_dump(mode="json", context={"images": {}}) for message in request.conversation()]
        self.plain_prompt = "".join(message["content"] for message in messages)
        self.prompt = self.plain_prompt if request.raw else json.dumps(messages, ensure_ascii=False, indent=1)

    @property
    def reply_format(self) -> ReplyFormat | None:
        """The tools that may be called, which a run keeps so that it can be repeated."""
        request = self.request
        tools = tuple(tool for tool in request.tools if request.forced_tool in (None, tool.name))
        if not tools or request.tool_choice == "none":
            return None
        return ReplyFormat(tools=tools, must_call=request.must_call, one_call=not request.parallel_tool_calls)

    @property
    def settings(self) -> Settings:
        """The settings that were sent. For the rest the server used its own, which are not known."""
        return Settings(**self._sent)

    def adapt_to(self, server: str, dialect: Dialect) -> None:
        """Adapts the body to the server's software (`owned_by` in its model list) and to the spellings it accepts."""
        self._server, self.dialect = server, dict(dialect)
        if server in _KNOWN_SERVERS:  # with its seed on record, a reply can be repeated
            self._sent.setdefault("seed", new_seed())

    def body(self) -> dict[str, Any]:
        request = self.request
        body: dict[str, Any] = {"model": self.target.model, "stream": True}
        if request.raw:
            body["prompt"] = list(request.prompt_ids) or self.prompt
        else:
            body |= _chat(request, next(iter(self._spelling(_EARLIER_THOUGHTS)), None))
        for part in (*self._sent, _USAGE):
            for field, value in self._spelling(part).items():
                body[field] = body.get(field, {}) | value if field == "chat_template_kwargs" else value
        if self._fresh and self._server == _LLAMA_CPP:
            body["cache_prompt"] = False
        return body

    def respell(self, complaint: str) -> bool:
        """Tries another spelling of each setting that an error names, or drops it if optional. Says if any changed."""
        changed = False
        for part in self._named_in(complaint):
            place, spellings = self.dialect.get(self._key(part), 0), self._spellings(part)
            if place + 1 < len(spellings) and _invites(part, complaint):
                self.dialect[self._key(part)], changed = place + 1, True
            elif part in self._sent and part not in self._required:
                del self._sent[part]
                self.dialect.pop(self._key(part), None)
                message = f"The server rejected {part}, so it ran without. It said: {complaint}"
                self._rejections.append(Notice(message, "setting_dropped", field=_field_of(part)))
                changed = True
        return changed

    def rejected_setting(self, complaint: str) -> str | None:
        """Returns the field, such as `settings.top_k`, of a sent setting that the server's error names, if any."""
        return next((_field_of(part) for part in self._named_in(complaint) if part in self._sent), None)

    def warnings(self) -> list[Notice]:
        warnings = list(self._rejections)
        if self._unsent:
            message = f"A remote target cannot use these, so they were left out: {', '.join(self._unsent)}."
            warnings.append(Notice(message, "setting_dropped", field=_field_of(self._unsent[0])))
        doubtful = [name for name in _EXTENSIONS if name in self._sent]
        if doubtful and self._server not in _KNOWN_SERVERS:
            message = f"These are outside the OpenAI protocol, so the server may ignore them: {', '.join(doubtful)}."
            warnings.append(Notice(message, "setting_unconfirmed", field=_field_of(doubtful[0])))
        return warnings

    def _named_in(self, complaint: str) -> list[str]:
        replays = any(message.reasoning for message in self.request.messages)
        parts = [*self._sent, _USAGE, *([_EARLIER_THOUGHTS] if replays else [])]
        words = set(re.findall(r"\w+", complaint))
        return [part for part in parts if words & {*self._spelling(part), _INNER_FIELDS.get(part)}]

    def _key(self, part: str) -> str:
        return f"think={self._sent.get(part)}" if part == "think" else part

    def _spelling(self, part: str) -> dict[str, Any]:
        spellings = self._spellings(part)
        return spellings[min(self.dialect.get(self._key(part), 0), len(spellings) - 1)]

    def _spellings(self, part: str) -> list[dict[str, Any]]:
        """Returns the ways in which servers spell one setting, each as fields of the body, the most common first."""
        value = self._sent.get(part)
        switch = {"chat_template_kwargs": {"enable_thinking": value}}
        if part == _USAGE:
            return [{"stream_options": {"include_usage": True}}, {}]
        if part == _EARLIER_THOUGHTS:  # Cerebras and Groq take only `reasoning`, and Mistral takes neither
            return [{"reasoning_content": None}, {"reasoning": None}, {}]
        if part == "think" and value:
            own = self._sent.get("reasoning_effort")
            return [switch, *({"reasoning_effort": level} for level in ([own] if own else ["high", "default"]))]
        if part == "think":
            return [{"reasoning_effort": "none"} | (switch if self._server in _KNOWN_SERVERS else {}), switch]
        if part == "max_tokens" and not self.request.raw:  # /completions has only the old name
            return [{part: value}, {"max_completion_tokens": value}]
        if part == "seed":
            return [{part: value}, {"random_seed": value}]
        if part == "json_schema":
            return [{"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": value}}}]
        if part == "repetition_penalty" and self._server == _LLAMA_CPP:
            return [{"repeat_penalty": value}]
        return [{part: 1.0 if part == "top_p" and value == 0 else value}]  # in Settings, a top-p of 0 is off


def _invites(part: str, complaint: str) -> bool:
    """Says whether an error justifies trying a setting's other name, which a server might silently ignore."""
    if part == "seed":
        return _FORBIDS_UNKNOWN_FIELDS.search(complaint) is not None
    return part != "max_tokens" or "max_completion_tokens" in complaint


def _field_of(name: str) -> str:
    return name if name in _LOCAL_REQUEST_FIELDS else f"settings.{name}"


def _chat(request: Request, reasoning_field: str | None) -> dict[str, Any]:
    fields: dict[str, Any] = {"messages": [_message(message, reasoning_field) for message in request.conversation()]}
    if request.tools:
        forced = request.forced_tool and {"type": "function", "function": {"name": request.forced_tool}}
        fields["tools"] = [tool.as_function() for tool in request.tools]
        fields["tool_choice"] = forced or request.tool_choice
        if not request.parallel_tool_calls:
            fields["parallel_tool_calls"] = False
    if request.continue_final_message:
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
    if request.template_arguments:
        fields["chat_template_kwargs"] = request.template_arguments
    return fields


def _message(message: Message, reasoning_field: str | None) -> dict[str, Any]:
    extras = {"tool_calls": [call.as_function() for call in message.tool_calls], "tool_call_id": message.tool_call_id}
    extras |= {reasoning_field: message.reasoning} if reasoning_field else {}
    return {"role": message.role, "content": message.openai_content()} | {name: v for name, v in extras.items() if v}


def request_again(run: Run) -> Request:
    """Rebuilds the request of a remote run, to repeat it."""

    def with_picture(value: dict[str, Any]) -> Any:
        return next((image for image in run.images if image.digest == value.get("digest")), value)

    given: dict[str, Any] = {"prompt": run.prompt, "raw": run.runtime.details.get("path") == "/completions"}
    if not given["raw"]:
        with contextlib.suppress(ValueError):  # an imported run can hold anything
            given = {"messages": json.loads(run.prompt, object_hook=with_picture)}
    if asked := run.reply_format:
        choice = "required" if asked.must_call else "auto"
        given |= {"tools": asked.tools, "tool_choice": choice, "parallel_tool_calls": not asked.one_call}
    return Request(
        target=run.target, settings=run.settings, workload=run.workload, reuse_key=None, owner=run.owner, **given
    )
