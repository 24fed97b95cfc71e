"""What a resumed batch must have in common with its start. Stored results hold it, so it must never change."""

import hashlib
import json
from typing import TYPE_CHECKING

from tokenpace.engine.core.settings import Settings
from tokenpace.engine.studies.batch.spec import Batch

if TYPE_CHECKING:
    from tokenpace.engine.engine import Engine


def fingerprint(engine: "Engine", batch: Batch, settings: Settings) -> str:
    target, revision = engine.router.check(batch.target), None
    if batch.template:
        engine.presets.load().template(batch.template)
    if not target.remote:
        check = engine.models.check(target.model)
        target, revision = check.choose(target.device, target.precision).target, check.revision
    facts = [
        str(target),
        revision,
        settings.model_dump(exclude={"seed", "kv_cache", "speculate", "draft"}, exclude_defaults=True),
        batch.model_dump(include={"chat", "system", "template", "tokenizer"}),
        batch.samples_per_prompt,
    ]
    return "job-" + hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:12]
