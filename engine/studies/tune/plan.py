"""Decides which methods a tuning tries, and on which models."""

import itertools
import math
from dataclasses import dataclass, field

import numpy as np

from tokenpace.engine.core.errors import InputError, ModelError
from tokenpace.engine.core.target import DEFAULT_MODEL
from tokenpace.engine.grid.gateway import Gateway, ResolvedTarget
from tokenpace.engine.studies.evaluate.rows import RowState
from tokenpace.engine.studies.tune.classifiers import FittedClassifier, encoders_for
from tokenpace.engine.studies.tune.division import TuningCases
from tokenpace.engine.studies.tune.records import StepState, TuneRequest
from tokenpace.engine.tasks.method import Method, MethodName
from tokenpace.engine.tasks.training_set import DEFAULT_SHOTS, input_text

CLASSIFIERS: tuple[MethodName, ...] = ("words", "encoder")
PROMPTED: tuple[MethodName, ...] = ("prompt", "examples", "nearest")
SMALLEST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SMALLEST_MODEL_BELOW_MINUTES = 5
_MAX_FIXED_SHOTS = 16


@dataclass(eq=False)
class Trial:
    """One step of the plan: a method on a model, and its row once it has one."""

    method: Method
    model: ResolvedTarget | None
    variant: str
    named: bool = False
    """Whether the user named its model, so that a failure leaves the result incomplete."""
    skipped: str = ""
    """Why the trial was skipped before it got a row."""
    running: bool = False
    row: RowState | None = None
    fitted: FittedClassifier | None = None
    vectors: dict[str, np.ndarray] = field(default_factory=dict)
    """Each text's embedding, cached so that a second fit need not encode again."""

    @property
    def note(self) -> str:
        return (self.row.dropped or str(self.row.error or "")) if self.row else self.skipped

    @property
    def state(self) -> StepState:
        if self.running:
            return "running"
        if self.row:
            return "dropped" if self.note else "done"
        return "skipped" if self.note else "waiting"

    def give_up(self, why: str) -> None:
        if self.row:
            self.row.dropped = why
        else:
            self.skipped = why


def plan_trials(gateway: Gateway, request: TuneRequest, cases: TuningCases) -> list[Trial]:
    """Returns the trials in the order in which they run: classifiers, then prompts, and last an adapter."""
    named = [resolve_model(gateway, name, "targets") for name in dict.fromkeys(request.targets)]
    encoders = [each for each in named if each.source and each.source.is_encoder]
    models = [each for each in named if each not in encoders]
    labels, first, trials = cases.answers.labels, cases.variants[0], []
    if not labels and (encoders or set(CLASSIFIERS) & set(request.methods)):
        raise InputError("A classifier needs labels, and these cases expect other answers. Leave it out.")
    if labels and request.wants("words"):
        trials.append(Trial(Method(name="words"), None, first))
    if labels and request.wants("encoder"):
        for name in [str(each.target) for each in encoders] or encoders_for(list(map(input_text, cases.distinct))):
            trials.append(Trial(Method(name="encoder", model=name), None, first, bool(encoders)))
    if not named and any(map(request.wants, (*PROMPTED, "lora"))):
        try:
            models = [_default_model(gateway, request)]
        except (InputError, ModelError) as error:
            if not trials:
                raise
            trials.append(Trial(Method(model=DEFAULT_MODEL), None, first, skipped=str(error)))
    fixed = min(max(len(labels), DEFAULT_SHOTS), _MAX_FIXED_SHOTS)
    for model, variant, name in itertools.product(models, cases.variants, filter(request.wants, PROMPTED)):
        shots = request.shots or (fixed if name == "examples" else DEFAULT_SHOTS)
        trials.append(Trial(Method(name=name, model=model.exact_name, shots=shots), model, variant, bool(named)))
    if request.wants("lora") and (base := next((m for m in models if m.source and m.source.weight_files), None)):
        trials.append(Trial(Method(name="lora", model=base.exact_name), base, first))
    if not trials:
        raise InputError("None of these methods suits these models. Choose others.", field="methods")
    return trials


def resolve_model(gateway: Gateway, name: str, field_name: str) -> ResolvedTarget:
    resolved = gateway.resolve(name)
    if resolved.target.task is not None:
        raise InputError(f"{name} is a task, and tuning needs a model. Name one.", field=field_name)
    return resolved


def _default_model(gateway: Gateway, request: TuneRequest) -> ResolvedTarget:
    """Returns the default model, or a smaller one if the time or the memory is too short for it."""
    usual = gateway.resolve(DEFAULT_MODEL)
    is_short = request.minutes < _SMALLEST_MODEL_BELOW_MINUTES and not usual.target.traits.own_memory
    too_large = usual.option and (usual.option.process_bytes or 0) > (request.max_memory or math.inf)
    return gateway.resolve(SMALLEST_MODEL) if is_short or too_large else usual
