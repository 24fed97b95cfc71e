"""Turns a request into a ReplyWriter that is ready to decode on one model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tokenpace.engine.core.errors import ContextLengthError, InputError
from tokenpace.engine.core.events import Delta
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.policy import RunPolicy
from tokenpace.engine.core.reply_format import ReplyFormat
from tokenpace.engine.core.request import Request
from tokenpace.engine.core.run import Run
from tokenpace.engine.core.settings import DEFAULT_MAX_TOKENS, DEFAULT_THINKING_TOKENS, ENDS_WITH_ITS_JSON, Settings
from tokenpace.engine.core.target import Target
from tokenpace.engine.decoding.model import LoadedModel
from tokenpace.engine.decoding.reply import ReplyWriter
from tokenpace.engine.presets import Presets, TemplatePreset
from tokenpace.engine.text.prompt import Prompt
from tokenpace.engine.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ResolvedRequest:
    """A request, with the templates that it names looked up."""

    request: Request
    template: TemplatePreset | None
    fallback_template: TemplatePreset | None
    prompt: Prompt | None = None
    """An earlier run's prompt, which is then used in place of the request's."""
    forced: tuple[int, ...] = ()
    """The tokens with which the reply must begin."""

    def preset(self, tokenizer: Tokenizer) -> TemplatePreset | None:
        """Returns the template that is used in place of the model's own, if any."""
        return self.template or (None if tokenizer.chat_template else self.fallback_template)

    def jinja(self, tokenizer: Tokenizer) -> str | None:
        preset = self.preset(tokenizer)
        return preset.jinja if preset else tokenizer.chat_template


def resolve_requests(requests: Iterable[Request], presets: Presets) -> list[ResolvedRequest]:
    def resolve(request: Request) -> ResolvedRequest:
        names = (request.template, presets.model(Target.parse(request.target).model).template)
        template, fallback = (presets.template(name) if name else None for name in names)
        return ResolvedRequest(request, template, fallback)

    return [resolve(request) for request in requests]


def resolve_again(run: Run, forced: tuple[int, ...], **fields: Any) -> ResolvedRequest:
    """Returns a request that reads the same prompt tokens as an earlier run, with the same settings."""
    request = Request(
        target=run.target,
        prompt="(the run's own tokens)",
        tokenizer=run.tokenizer,
        settings=run.settings.replace(draft=None) if run.settings.speculate is False else run.settings,
        reuse_key=None,
        owner=run.owner,
        **fields,
    )
    prompt = Prompt(run.prompt, list(run.prompt_token_ids), [], run.reply_format or ReplyFormat(), run.images)
    return ResolvedRequest(request, None, None, prompt, forced)


def open_reply(
    model: LoadedModel, resolved: ResolvedRequest, policy: RunPolicy, index: int, emit: Callable[[Delta], None]
) -> ReplyWriter:
    request = resolved.request
    settings = request.settings.resolve(model.generation_config)
    _check_token_ids(settings, model.tokenizer)
    if resolved.forced and model.backend.vocab_size and max(resolved.forced) >= model.backend.vocab_size:
        raise InputError(f"This model has no token with id {max(resolved.forced)}. Choose one of its alternatives.")
    if settings.json_schema is not None and settings.stop:
        if not set(map(model.tokenizer.token_id, settings.stop)) <= model.end_tokens(settings):
            raise InputError(f"{ENDS_WITH_ITS_JSON}.")
        settings = settings.replace(stop=())
    preset = resolved.preset(model.tokenizer)
    if preset and not (request.raw or settings.ignore_eos or settings.json_schema is not None or request.must_call):
        settings = settings.replace(stop=tuple(dict.fromkeys(settings.stop + preset.stop)))
    settings = _with_special_stops(settings, model.tokenizer)
    limit = 0 if request.score_prompt == "only" else settings.max_tokens or 0
    if prompt := resolved.prompt:
        prompt = prompt.with_images(model.images.for_request(None), prompt.images) if prompt.images else prompt
    else:
        builder = model.prompt_builder(reuse_key(request, policy), bool(request.all_images))
        prompt = builder.build(request, resolved.jinja(model.tokenizer), limit, may_drop_turns=policy.drops_turns)
    if model.backend.vocab_size and max(prompt.ids) >= model.backend.vocab_size:
        raise InputError(
            f"The prompt has token id {max(prompt.ids)}, and the model knows only {model.backend.vocab_size:,} "
            "tokens. Check that the tokenizer belongs to this model."
        )
    if prompt.may_think and limit and request.settings.max_tokens is None and not settings.ignore_eos:
        settings = _with_room_to_think(settings, model.context_length and model.context_length - len(prompt.ids))
        limit = settings.max_tokens or 0
    room = model.context_length - len(prompt.ids) if model.context_length else limit
    if room < limit:
        squeeze = (
            f"The prompt's {len(prompt.ids):,} tokens leave room for {room:,} more in the model's context "
            f"of {model.context_length:,}, not {limit:,}."
        )
        if settings.ignore_eos:
            raise ContextLengthError(f"{squeeze} Ask for fewer tokens.")
        if request.settings.max_tokens is not None:
            prompt.warnings.append(
                Notice(f"{squeeze} The reply is capped there.", "reply_capped", field="settings.max_tokens")
            )
    return ReplyWriter(model, request, prompt, settings, min(limit, room), resolved.forced, index, emit)


def _with_room_to_think(settings: Settings, room: int | None) -> Settings:
    """Adds a budget for the thought to the default length, so that the answer still has its room."""
    budget = settings.thinking_tokens
    if budget is None:
        spare = DEFAULT_THINKING_TOKENS if room is None else max(room - DEFAULT_MAX_TOKENS, room // 2)
        budget = min(DEFAULT_THINKING_TOKENS, spare)
    return settings.model_copy(update={"thinking_tokens": budget, "max_tokens": budget + DEFAULT_MAX_TOKENS})


def reuse_key(request: Request, policy: RunPolicy) -> str | None:
    """Returns the key under which a request shares the caches. A timed request shares them only if it names a key."""
    return request.reuse_key if policy.live else request.reuse_key or None


def _check_token_ids(settings: Settings, tokenizer: Tokenizer) -> None:
    named = [token for stop in settings.stop_tokens for token in stop] + list(settings.logit_bias or ())
    for token in named if settings.eos_token is None else [*named, settings.eos_token]:
        if tokenizer.token(token) is None:
            raise InputError(
                f"This model's tokenizer has no token with id {token}. Check the stop, end and biased tokens."
            )


def _with_special_stops(settings: Settings, tokenizer: Tokenizer) -> Settings:
    """Adds a stop token for each stop text that spells a special token, since such a token decodes to no text."""
    special = [(token,) for token in map(tokenizer.token_id, settings.stop) if token in tokenizer.special_ids]
    stops = tuple(dict.fromkeys([*settings.stop_tokens, *special]))
    return settings.replace(stop_tokens=stops) if special else settings
