"""Measures a visitor's request against the limits. Each check raises an InputError that names its limit."""

import json
from collections.abc import Iterable, Sequence

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.request import PromptSize, Request
from tokenpace.engine.core.schemas import depth_of
from tokenpace.engine.core.settings import DEFAULT_MAX_TOKENS
from tokenpace.engine.hosting.limits import Limits

OVER_LIMIT = "over_limit"
CHARACTERS_PER_TOKEN, PICTURE_TOKENS = PromptSize.CHARACTERS_PER_TOKEN, PromptSize.PICTURE_TOKENS
MIN_TURN_CHARACTERS = 16  # an empty turn still costs its template's tokens


class SizeChecks:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits

    def length(self, asked: int | None, default: int) -> int:
        """Returns the length limit of a reply: the one that was asked for, or the default within the server's limit."""
        limit = self._limits.reply_tokens
        if asked and asked > limit:
            raise InputError(
                f"A reply can have {limit:,} tokens on this server, not {asked:,}. Ask for fewer.",
                OVER_LIMIT,
                field="settings.max_tokens",
            )
        return asked or min(default, limit)

    def prompt(self, request: Request, more: Iterable[str] = ()) -> int:
        """Checks a prompt, with `more` texts added to it, and returns about how many tokens it has."""
        settings, tools = request.settings, [tool.model_dump() for tool in request.tools]
        self.schemas(settings.json_schema, *(tool.parameters for tool in request.tools))
        if any(isinstance(value, dict | list | tuple) for value in request.template_arguments.values()):
            raise InputError("On this server, a template's argument is a text, a number, true or false.")
        turns = [*(m.characters + len(m.tool_call_id or "") for m in request.conversation()), *map(len, more)]
        extras = (settings.json_schema, settings.stop, settings.stop_tokens, settings.logit_bias, tools)
        size = sum(max(turn, MIN_TURN_CHARACTERS) for turn in turns) + len(request.prompt_ids) * CHARACTERS_PER_TOKEN
        size += sum(len(json.dumps(each, ensure_ascii=False)) for each in extras if each)
        # A template may write an argument in every turn.
        size += sum(len(name) + len(str(value)) * len(turns) for name, value in request.template_arguments.items())
        self.characters(size)
        return size // CHARACTERS_PER_TOKEN + self._pictures(request)

    def _pictures(self, request: Request) -> int:
        limits, images = self._limits.for_a_picture, request.all_images
        limits.check_count(len(images))
        for image in images:
            limits.check_bytes(len(image.data))
            limits.check_pixels(image.width, image.height)
        return len(images) * PICTURE_TOKENS

    def replies(self, request: Request, follow_ups: Sequence[str] = ()) -> list[int]:
        """Returns about how many tokens each turn reads and writes. A scored prompt counts once per alternative."""
        length = self.length(request.settings.max_tokens or DEFAULT_MAX_TOKENS, DEFAULT_MAX_TOKENS)
        turns = range(len(follow_ups) + 1)
        tokens = [self.prompt(request, follow_ups[:turn]) + (turn + 1) * length for turn in turns]
        if request.score_prompt:
            tokens[0] += (tokens[0] - length) * (request.logprobs or 0)
            self.total(tokens, "Scoring this prompt", "Ask for fewer alternatives, or shorten it.")
        return tokens

    def schemas(self, *schemas: object) -> None:
        if (depth := max(map(depth_of, schemas))) > self._limits.schema_depth:
            raise InputError(
                f"The schema is nested {depth} deep; this server's limit is {self._limits.schema_depth}.", OVER_LIMIT
            )

    def characters(self, characters: int) -> None:
        if characters > self._limits.prompt_characters:
            raise InputError(
                f"The prompt has {characters:,} characters, with any earlier turns, stops and schema; this server's "
                f"limit is {self._limits.prompt_characters:,}. Shorten it, or start a new chat.",
                OVER_LIMIT,
            )

    def count(self, replies: int) -> None:
        if replies > (limit := self._limits.batch_replies):
            raise InputError(f"This server writes at most {limit:,} replies to one request. Ask for fewer.", OVER_LIMIT)

    def together(self, replies: Sequence[int]) -> None:
        """Checks the total of several replies. A single reply is bounded by its prompt and its length."""
        if len(replies) > 1:
            self.total(replies, "These replies", "Ask for fewer, or shorter ones.")

    def total(self, tokens: Iterable[int], work: str, way_out: str) -> None:
        if (total := sum(tokens)) > (limit := self._limits.bench_tokens):
            raise InputError(
                f"{work} would read and write about {total:,} tokens; this server's limit is {limit:,}. {way_out}",
                OVER_LIMIT,
            )
