"""Refuses a model that no backend can run. It reads only the config, so no weights are downloaded first."""

from tokenpace.engine.backends.model_types import causal_types, known_types, vision_types
from tokenpace.engine.backends.registry import providers
from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.machine import installed_version
from tokenpace.engine.models.folders import export_patterns, first_name


def check_runnable(source: Source, trust_remote_code: bool) -> None:
    if source.is_encoder and source.weight_files:
        return
    _check_causal(source)
    if not source.weight_files and not source.exports:
        names = " or ".join(("pytorch_model.bin", *export_patterns()))
        raise InputError(f"{source.name} has no weights that Tokenpace reads: model.safetensors, {names}.")
    if source.weight_files and _needs_own_code(source) and not trust_remote_code:
        raise InputError(
            f"{source.name} runs Python code of its own. Read it, then start Tokenpace trusting remote code.",
            "remote_code",
        )
    if source.exports:  # those may run, whatever the weights beside them are
        return
    if unknown := why_unknown(source):
        raise InputError(f"{source.name} cannot run: {unknown}. A GGUF repository of it may run on llama.cpp.")
    if (packed := source.quantisation) and not any(packed.method in each.reads_quantised for each in providers()):
        raise InputError(
            f"{source.name} is quantised with {packed.label}, which Tokenpace cannot read. "
            f"Name {original_of(source)}, with @openvino/int4 for a like size, or a GGUF repository of it."
        )


def why_unknown(source: Source) -> str | None:
    """Returns why transformers cannot load the model, as a clause for a message, or None if it can."""
    kind = source.config.get("model_type")
    if _is_built_in(source) or _needs_own_code(source):
        return None
    if not kind:
        return "its config.json has no model_type"
    if str(kind) in known_types():
        return f"a {kind} model is not a causal language model, of text or of text and pictures"
    return f"transformers {installed_version('transformers')} does not know its architecture, {str(kind)[:60]!r}"


def original_of(source: Source) -> str:
    """Returns a phrase for the model that a quantised checkpoint was made from."""
    return "the model that it was made from" + (f" (its card says {source.base_model})" if source.base_model else "")


def _check_causal(source: Source) -> None:
    config, kind = source.config, str(source.config.get("model_type"))
    architectures = [str(name) for name in config.get("architectures") or []]
    has_vision = "text_config" in config or kind in vision_types()
    causal = (
        not architectures
        or "AutoModelForCausalLM" in (config.get("auto_map") or {})
        or any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in architectures)
        or (has_vision and architectures[0].endswith(("ForConditionalGeneration", "ForVisionText2Text")))
        or (source.weight_files and kind not in known_types())  # which has a refusal of its own
    )
    if config.get("is_encoder_decoder") or not causal:
        what = first_name(architectures) or "sequence-to-sequence model"
        raise InputError(f"{source.name} is a {what}, not a causal language model. Choose a text-generation model.")


def _is_built_in(source: Source) -> bool:
    return str(source.config.get("model_type")) in causal_types() | vision_types()


def _needs_own_code(source: Source) -> bool:
    return "AutoModelForCausalLM" in (source.config.get("auto_map") or {}) and not _is_built_in(source)
