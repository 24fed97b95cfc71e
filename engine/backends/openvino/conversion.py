"""From a model's weights to an OpenVINO model: an export in 16 or 32 bits, then compression."""

from collections.abc import Callable
from pathlib import Path

from tokenpace.engine.backends.failures import explain_load_failure
from tokenpace.engine.backends.memory import weight_bytes
from tokenpace.engine.backends.openvino.compression import compress
from tokenpace.engine.backends.provider import ConversionJob
from tokenpace.engine.core.precision import FP16, FP32
from tokenpace.engine.text.tokenizer import PIPELINE


def convert(job: ConversionJob) -> Path:
    dtype = FP32 if job.precision.exact else FP16
    exported = job.stored(dtype)
    written = {job.precision} if exported else {job.precision, dtype}
    job.check_disk(sum(weight_bytes(job.source, precision) or 0 for precision in written))
    # Two processes, so that torch's copy of the weights is gone before compression starts.
    if exported is None:
        exported = job.workspace / "exported"
        job.run(
            export,
            source=str(job.weights),
            output=str(exported),
            dtype=dtype.name,
            trust_remote_code=job.trust_remote_code,
        )
    if not job.recipe:
        return exported
    compressed = job.workspace / "compressed"
    # The exporter's copy of tokenizer.json is altered. Without one, it has made one from the model's other files.
    tokenizer = job.weights if (job.weights / PIPELINE).is_file() else exported
    job.run(compress, source=str(exported), output=str(compressed), options=job.recipe, tokenizer=str(tokenizer))
    return compressed


def export(report: Callable[[str], None], source: str, output: str, dtype: str, trust_remote_code: bool) -> None:
    report("starting the exporter")
    from optimum.exporters.openvino import main_export
    from optimum.intel import OVConfig

    from tokenpace.engine.backends.pytorch.model import load_weights

    try:  # the exporter accepts a checkpoint with weights missing
        load_weights(Path(source), trust_remote_code, dtype="auto")
    except Exception as error:
        raise explain_load_failure(source, error) from error
    report("tracing the model")
    main_export(
        source,
        output,
        task="text-generation-with-past",
        library_name="transformers",
        ov_config=OVConfig(dtype=dtype),  # without this, a large model is quantised unasked
        trust_remote_code=trust_remote_code,
        local_files_only=True,
        model_loading_kwargs={"weights_only": True},
    )
