"""Converts a model's weights for OpenVINO: an export in 16 or 32 bits, and then any compression."""

import shutil
from pathlib import Path

from tokenpace.engine.backends.encoder_config import ENCODER_FILES, read_encoder_config
from tokenpace.engine.backends.memory import weight_bytes
from tokenpace.engine.backends.openvino.architectures import exporter_transformers, is_multi_part
from tokenpace.engine.backends.openvino.compression import compress
from tokenpace.engine.backends.openvino.exporter.export import export
from tokenpace.engine.backends.openvino.exporter.libraries import install_libraries
from tokenpace.engine.backends.provider import ConversionJob
from tokenpace.engine.backends.vision import IMAGE_CONFIGS
from tokenpace.engine.core.precision import FP16, FP32
from tokenpace.engine.text.tokenizer import PIPELINE


def convert(job: ConversionJob) -> Path:
    if job.source.is_encoder:  # an encoder that cannot be run is refused before the work
        read_encoder_config(job.source.name, job.weights)
    dtype = FP32 if job.precision.exact else FP16
    exported = job.stored(dtype)
    written = {job.precision} if exported else {job.precision, dtype}
    job.check_disk(sum(weight_bytes(job.source, precision) or 0 for precision in written))
    # Export and compression have a process each, so that torch's copy of the weights is gone before the second.
    if exported is None:
        exported = job.workspace / "exported"
        job.run(
            export,
            libraries=str(install_libraries(job.job, exporter_transformers(job.source.config))),
            source=str(job.weights),
            output=str(exported),
            dtype=dtype.name,
            multi_part=is_multi_part(job.source.config),
            trust_remote_code=job.trust_remote_code,
            encoder=job.source.is_encoder,
        )
        for name in (*IMAGE_CONFIGS, *ENCODER_FILES):  # the exporter writes its own reading of these, or none
            (exported / name).unlink(missing_ok=True)
            if (job.weights / name).is_file():
                (exported / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(job.weights / name, exported / name)
    if not job.recipe:
        return exported
    compressed = job.workspace / "compressed"
    # The exporter's copy of tokenizer.json is altered. Without one, it has made one from the model's other files.
    tokenizer = job.weights if (job.weights / PIPELINE).is_file() else exported
    job.run(compress, source=str(exported), output=str(compressed), options=job.recipe, tokenizer=str(tokenizer))
    return compressed
