"""Tools for a chat template that knows none: described in the system prompt, and called in Hermes' format."""

import json
from collections.abc import Sequence

from tokenpace.engine.core.request import Message
from tokenpace.engine.core.tools import Tool

WARNING = "This chat template knows no tools, so they are described in the system prompt. The model may not use them."
_INSTRUCTIONS = """You can use these tools:
{tools}

To use one, reply with:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>"""


def in_plain_words(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """The same chat, with only text, and only from the system, the user and the assistant."""
    plain: list[Message] = []
    names = {call.id: call.name for message in messages for call in message.tool_calls}
    for before, message in zip([None, *messages], messages, strict=False):
        if message.role != "tool":
            plain.append(message.model_copy(update={"content": _with_calls(message), "tool_calls": ()}))
            continue
        # Many templates insist that the user and the assistant take turns.
        earlier = f"{plain.pop().content}\n" if before and before.role == "tool" else ""
        result = f"The tool {names.get(message.tool_call_id or '', 'that you called')} returned: {message.content}"
        plain.append(Message(role="user", content=f"{earlier}{result}"))
    if not tools:
        return plain
    listed = "\n".join(json.dumps(tool.model_dump(), ensure_ascii=False) for tool in tools)
    own = f"{plain.pop(0).content}\n\n" if plain[0].role == "system" else ""
    return [Message(role="system", content=own + _INSTRUCTIONS.format(tools=listed)), *plain]


def _with_calls(message: Message) -> str:
    calls = (f'{{"name": "{call.name}", "arguments": {call.arguments}}}' for call in message.tool_calls)
    return "\n".join(filter(None, [message.content, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]))
