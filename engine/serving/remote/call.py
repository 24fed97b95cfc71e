"""A request in the OpenAI protocol's terms, and what was lost in putting it so."""

import json
import re
from typing import Any

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.policy import RunPolicy
from tokenpace.engine.core.reply_format import ReplyFormat
from tokenpace.engine.core.request import Message, Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.settings import DEFAULT_MAX_TOKENS, Settings, new_seed
from tokenpace.engine.core.target import Target

_STANDARD = (
    "max_tokens",
    "temperature",
    "top_p",
    "seed",
    "stop",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "reasoning_effort",
)
_EXTENSIONS = ("top_k", "min_p", "repetition_penalty", "ignore_eos")
_LLAMA_CPP = "llamacpp"
_KNOW_THE_EXTENSIONS = (_LLAMA_CPP, "vllm", "tokenpace")
_LOCAL_REQUEST_FIELDS = ("template", "tokenizer", "threads", "logprobs", "score_prompt")


class RemoteCall:
    def __init__(self, request: Request, policy: RunPolicy) -> None:
        self.request = request
        self.target = Target.parse(request.target)
        self.path = "/completions" if request.raw else "/chat/completions"
        self._fresh = not policy.remote_reuse or request.reuse_key is None
        self._server = ""
        self._limit_field = "max_tokens"
        self._ask_for_usage = True
        self._rejections: list[str] = []
        asked = request.settings.model_dump(exclude_defaults=True)
        sendable = {name: asked.pop(name) for name in (*_STANDARD, *_EXTENSIONS, "json_schema") if name in asked}
        self._sent = {"max_tokens": DEFAULT_MAX_TOKENS, "seed": new_seed(), **sendable}
        # The reply would not be what was asked for without these, and a program does not read warnings.
        self._kept = set(sendable) if policy.strict else set(sendable) & {"json_schema", "max_tokens"}
        self._think = asked.pop("think", None)
        given = request.model_dump(include=set(_LOCAL_REQUEST_FIELDS), exclude_defaults=True)
        if asked.get("speculate") is False:  # nothing is guessed here
            del asked["speculate"]
        self._unsent = [*asked, *(name for name in _LOCAL_REQUEST_FIELDS if name in given)]
        if self._unsent and policy.strict:
            raise InputError(f"A remote target cannot use {', '.join(self._unsent)}. Leave that out.")
        messages = [message.model_dump(mode="json", context={"images": {}}) for message in request.conversation()]
        self.plain_prompt = "".join(message["content"] for message in messages)
        self.prompt = self.plain_prompt if request.raw else json.dumps(messages, ensure_ascii=False, indent=1)
        self._input = (
            {"prompt": list(request.prompt_ids) or self.prompt} if request.raw else _chat(request, self._think)
        )

    @property
    def reply_format(self) -> ReplyFormat | None:
        """What a repeat needs of the tools."""
        request = self.request
        tools = tuple(tool for tool in request.tools if request.forced_tool in (None, tool.name))
        if not tools or request.tool_choice == "none":
            return None
        return ReplyFormat(tools=tools, must_call=request.must_call, one_call=not request.parallel_tool_calls)

    @property
    def depends_on_server(self) -> bool:
        return self._fresh or any(name in self._sent for name in _EXTENSIONS)

    def adapt_to(self, server: str) -> None:
        self._server = server

    @property
    def settings(self) -> Settings:
        """Those that the server took. The rest are its own, and not known."""
        return Settings(**self._sent)

    def body(self) -> dict[str, Any]:
        body = {"model": self.target.model, **self._input, "stream": True}
        body |= {self._field(name): value for name, value in self._sent.items()}
        if body.get("top_p") == 0:
            body["top_p"] = 1.0
        if "json_schema" in body:
            schema = {"name": "reply", "schema": body.pop("json_schema")}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        if self._think is False:
            body["reasoning_effort"] = "none"
        if self._ask_for_usage:
            body["stream_options"] = {"include_usage": True}
        if self._fresh and self._server == _LLAMA_CPP:
            body["cache_prompt"] = False
        return body

    def give_way(self, complaint: str) -> bool:
        """Leaves out the settings that a refusal names, and says whether that makes it worth another try."""

        def named(field: str) -> bool:
            return re.search(rf"\b{field}\b", complaint) is not None

        renamable = self._limit_field == "max_tokens" and not self.request.raw  # /completions has only the old name
        if renamable and named("max_tokens") and named("max_completion_tokens"):
            self._limit_field = "max_completion_tokens"
            return True
        rejected = [name for name in self._sent if name not in self._kept and named(self._field(name))]
        for name in rejected:
            del self._sent[name]
        if rejected:
            self._rejections.append(
                f"The server rejected {', '.join(rejected)}, so it ran without. It said: {complaint}"
            )
        if self._ask_for_usage and (named("stream_options") or named("include_usage")):
            self._ask_for_usage = False
            return True
        return bool(rejected)

    def warnings(self) -> list[str]:
        warnings = list(self._rejections)
        if self._unsent:
            warnings.append(f"A remote target cannot use these, so they were left out: {', '.join(self._unsent)}.")
        doubtful = [name for name in _EXTENSIONS if name in self._sent]
        if doubtful and self._server not in _KNOW_THE_EXTENSIONS:
            warnings.append(
                f"These are outside the OpenAI protocol, so the server may ignore them: {', '.join(doubtful)}."
            )
        return warnings

    def _field(self, name: str) -> str:
        if name == "repetition_penalty" and self._server == _LLAMA_CPP:
            return "repeat_penalty"
        return self._limit_field if name == "max_tokens" else name


def _chat(request: Request, think: bool | None) -> dict[str, Any]:
    fields: dict[str, Any] = {"messages": [_message(message) for message in request.conversation()]}
    if request.tools:
        forced = request.forced_tool and {"type": "function", "function": {"name": request.forced_tool}}
        fields |= {
            "tools": [tool.as_function() for tool in request.tools],
            "tool_choice": forced or request.tool_choice,
        }
        fields |= {} if request.parallel_tool_calls else {"parallel_tool_calls": False}
    if request.continue_final_message:
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
    # The protocol can only switch thinking off.
    if arguments := request.template_arguments | ({"enable_thinking": True} if think else {}):
        fields["chat_template_kwargs"] = arguments
    return fields


def _message(message: Message) -> dict[str, Any]:
    calls = [call.as_function() for call in message.tool_calls]
    extras = {"reasoning_content": message.reasoning, "tool_calls": calls, "tool_call_id": message.tool_call_id}
    return {"role": message.role, "content": message.openai_content()} | {name: v for name, v in extras.items() if v}


def request_again(run: Run) -> Request:
    def with_picture(value: dict[str, Any]) -> Any:
        return next((image for image in run.images if image.digest == value.get("digest")), value)

    chat = run.runtime.details.get("path") != "/completions"
    try:
        given = (
            {"messages": json.loads(run.prompt, object_hook=with_picture)}
            if chat
            else {"prompt": run.prompt, "raw": True}
        )
    except ValueError:  # an imported run can hold anything
        given = {"prompt": run.prompt}
    if asked := run.reply_format:
        choice = "required" if asked.must_call else "auto"
        given |= {"tools": asked.tools, "tool_choice": choice, "parallel_tool_calls": not asked.one_call}
    return Request(
        target=run.target, settings=run.settings, workload=run.workload, reuse_key=None, owner=run.owner, **given
    )
