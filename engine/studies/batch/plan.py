"""How a batch sends its rows: with which template, settings and seeds."""

import hashlib
import json
from dataclasses import dataclass, replace

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.settings import SEED_LIMIT, Settings
from tokenpace.engine.datasets.items import Item
from tokenpace.engine.grid.gateway import Gateway, ResolvedTarget
from tokenpace.engine.grid.sending import Dialogue
from tokenpace.engine.studies.batch.spec import DEFAULT_BATCH_TOKENS, Batch

SEED_STRIDE = 1_000_003  # so that batches with the seeds 0, 1, 2… share no samples


@dataclass(frozen=True)
class Plan:
    """A batch with its defaults filled in."""

    batch: Batch
    chat: bool
    settings: Settings
    greedy: bool
    """Whether a row that says nothing of sampling is answered greedily."""

    def job_id(self, resolved: ResolvedTarget) -> str:
        """Returns what a resumed batch must have in common with its start. Stored records hold it, so it is fixed."""
        batch, settings = self.batch, self._sampled(self.settings)
        facts = [
            str(resolved.target),
            resolved.source.revision if resolved.source else resolved.target.task and resolved.method.digest,
            settings.model_dump(exclude={"seed", "kv_cache", "speculate", "draft"}, exclude_defaults=True),
            batch.model_dump(include={"system", "template", "tokenizer"}) | {"chat": self.chat},
            batch.samples_per_prompt,
            *(tool.model_dump() for tool in batch.tools),
        ]
        return "job-" + hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:12]

    def dialogue(self, item: Item, seed: int, reuse_key: str) -> Dialogue:
        common = {name: getattr(self.batch, name) for name in ("system", "template", "tokenizer", "tools")}
        try:
            request = item.request(self.settings, raw=not self.chat, reuse_key=reuse_key, **common)
        except InputError as error:
            return Dialogue(None, error=error)
        settings = self._sampled(request.settings).replace(seed=seed)
        return Dialogue(request.model_copy(update={"settings": settings}), item.follow_ups)

    def seed(self, batch_seed: int, index: int, item: Item) -> int:
        """Returns the seed of result number `index`. A row's own seed wins over the batch's."""
        if "seed" in item.settings:
            return (item.settings["seed"] + index % self.batch.samples_per_prompt * SEED_STRIDE) % SEED_LIMIT
        return (batch_seed + index * SEED_STRIDE) % SEED_LIMIT

    def _sampled(self, settings: Settings) -> Settings:
        samples = settings.temperature is not None or settings.top_k or settings.top_p or settings.min_p
        return settings.model_copy(update={"temperature": 0.0}) if self.greedy and not samples else settings


def possible_plans(batch: Batch, gateway: Gateway, resolved: ResolvedTarget) -> list[Plan]:
    """Returns the plan for a new batch, and then those that a stored output of the same request may have."""
    settings = batch.settings
    if settings.temperature is None and (batch.unconditional or batch.samples_per_prompt > 1):
        settings = settings.replace(temperature=1.0)  # greedy samples would all be the same
    short = settings.replace(max_tokens=settings.max_tokens or DEFAULT_BATCH_TOKENS)
    continued = Plan(batch, False, short, False)
    if batch.unconditional:
        return [continued]
    suits_chat = gateway.has_chat_template(resolved) or batch.system or batch.template or batch.tools
    chat = bool(suits_chat if batch.chat == "auto" else batch.chat) and not batch.raw
    return [Plan(batch, chat, settings, True), replace(continued, chat=chat), *[continued] * (batch.chat == "auto")]
