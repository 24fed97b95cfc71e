"""What a resumed batch must have in common with its start. Stored results hold it, so it must never change."""

import hashlib
import json

from tokenpace.engine.core.settings import Settings
from tokenpace.engine.core.target import Target
from tokenpace.engine.studies.batch.spec import Batch


def fingerprint(target: Target, revision: str | None, batch: Batch, settings: Settings) -> str:
    facts = [
        str(target),
        revision,
        settings.model_dump(exclude={"seed", "kv_cache", "speculate", "draft"}, exclude_defaults=True),
        batch.model_dump(include={"chat", "system", "template", "tokenizer"}),
        batch.samples_per_prompt,
    ]
    return "job-" + hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:12]
