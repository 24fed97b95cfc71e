"""Traces a model into OpenVINO's format. It runs only in a child process."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenpace.engine.backends.failures import LoadFailed, explain_load_failure
from tokenpace.engine.backends.openvino.exporter.libraries import use_libraries
from tokenpace.engine.backends.openvino.exporter.restating import restated


def export(
    report: Callable[[str], None],
    libraries: str,
    source: str,
    output: str,
    dtype: str,
    multi_part: bool,
    trust_remote_code: bool,
    encoder: bool = False,
) -> None:
    report("starting the exporter")
    use_libraries(libraries)
    import transformers
    from optimum.exporters.openvino import main_export
    from optimum.intel import OVConfig

    source = str(restated(Path(source), Path(output).with_name("restated")))
    trust = {"trust_remote_code": trust_remote_code, "local_files_only": True}
    loader = transformers.AutoModelForImageTextToText if multi_part else transformers.AutoModelForCausalLM
    task = "image-text-to-text" if multi_part else "text-generation-with-past"
    if encoder:
        loader, task = transformers.AutoModel, "feature-extraction"
    try:
        config = transformers.AutoConfig.from_pretrained(source, **trust)
        loading: dict[str, Any] = {"weights_only": True}
        if transformers.__version__.startswith("4.") and _restate_rope(config):
            loading["config"] = config
        # The exporter would fill missing weights with random numbers.
        found = loader.from_pretrained(source, dtype="auto", output_loading_info=True, **loading, **trust)[1]
        if missing := sorted(key for key in found["missing_keys"] if not key.startswith("pooler.")):
            raise ValueError(f"its files lack {len(missing)} of its weights, such as {missing[0]}")
    except Exception as error:
        if isinstance(explained := explain_load_failure(source, error), LoadFailed):
            raise  # as the exporter's failure: Tokenpace's newer transformers may load it
        raise explained from error
    report("tracing the model")
    main_export(
        source,
        output,
        task=task,
        library_name="transformers",
        ov_config=OVConfig(dtype=dtype),  # without this, a large model is quantised unasked
        model_loading_kwargs=loading,
        **trust,
    )


def _restate_rope(config: Any) -> bool:
    """Moves RoPE's settings from transformers 5's name to those of 4, which would ignore them. Says if it did."""
    text = config.get_text_config()
    if not (rope := dict(getattr(text, "rope_parameters", None) or {})):
        return False
    for name in ("rope_theta", "partial_rotary_factor"):
        if name in rope:
            setattr(text, name, rope.pop(name))
    text.rope_scaling = None if rope.get("rope_type", "default") == "default" else rope
    return True
