"""The LoRA step of a tuning: how much time to keep for what follows training, and the training itself."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenpace.engine.backends.registry import provider_of
from tokenpace.engine.core.child import run_in_child
from tokenpace.engine.core.files import read_json, write_atomically
from tokenpace.engine.core.machine import available_memory
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import Target
from tokenpace.engine.grid.gateway import Gateway, ResolvedTarget
from tokenpace.engine.models.conversion import MEMORY_CAP_SHARE
from tokenpace.engine.tasks import lora
from tokenpace.engine.tasks.method import Method
from tokenpace.engine.tasks.task import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Manifest, file_digest, write_manifest
from tokenpace.engine.tasks.training_set import TrainingSet

# Seconds on two cores. STARTING_S is the time that a child process takes to import its libraries.
STARTING_S, MEASURING_S = 10.0, 10.0
_MERGING_S_PER_BILLION, _LOADING_S_PER_BILLION, _CASE_S_PER_BILLION = 15.0, 25.0, 3.0


def converting_s(model: ResolvedTarget) -> float:
    """Estimates how long it takes to convert a model to its target's precision."""
    return 2 * STARTING_S + model.effort.convert_s * model.billions if model.converts else 0.0


def finishing_s(model: ResolvedTarget, cases: int, case_s: float | None) -> float:
    """Estimates how long it takes to merge, convert, load, score and measure an adapter of this model."""
    ready_s = STARTING_S + (_MERGING_S_PER_BILLION + _LOADING_S_PER_BILLION) * model.billions + converting_s(model)
    return ready_s + cases * (case_s or _CASE_S_PER_BILLION * model.billions) + MEASURING_S


def train(
    gateway: Gateway,
    job: Job,
    method: Method,
    training: TrainingSet,
    folder: Path,
    seconds: Callable[[], float],
    on_loss: Callable[[dict[str, Any]], None],
) -> None:
    """Trains an adapter, and writes it to `folder` as a task. `seconds()` gives the time left after the download."""
    served = Target.parse(str(method.model))
    device = served.device if served.traits.backend == provider_of("cpu").name else "cpu"
    base = gateway.prepare(job, gateway.resolve(f"{served.model}@{device}"), method.tokenizer)
    assert base.placed and base.tokenizer
    presets, ready = gateway.presets, base.placed.ready
    preset = presets.model(served.model)
    # The adapter is a model of its own, which the base's preset would not apply to.
    template = method.template or (None if base.tokenizer.chat_template or method.raw else preset.template)
    method = method.model_copy(update={"template": template, "tokenizer": method.tokenizer or preset.tokenizer})
    arguments = {
        "method": method.model_copy(update={"examples": training.examples}).model_dump(mode="json"),
        "base": str(ready.files.folder),
        "tokenizer": str(ready.tokenizer_folder),
        "template": presets.template(template).jinja if template else None,
        "device": device,
        "output": str((folder / ADAPTER_WEIGHTS).parent),
        "deadline": time.time() + seconds(),
        "trust_remote_code": ready.files.trust_remote_code,
    }
    cap = int(available_memory() * MEMORY_CAP_SHARE)
    run_in_child(job, "training", lora.train, arguments, "Training a LoRA adapter: ", cap, on_data=on_loss)
    # PEFT records the base model's local folder, which another machine lacks, so the model's name replaces it.
    source, config = ready.source, read_json(folder / ADAPTER_CONFIG)
    config |= {"base_model_name_or_path": source.name, "revision": source.revision if source.on_hub else None}
    write_atomically(folder / ADAPTER_CONFIG, json.dumps(config, indent=2))
    fields = {"weights": file_digest(folder / ADAPTER_WEIGHTS), "seen": training.seen}
    write_manifest(folder, Manifest(method=method.model_copy(update=fields)))
