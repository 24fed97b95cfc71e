"""Converts a model's weights for OpenVINO: an export in 16 or 32 bits, and then any compression with NNCF."""

import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tokenpace.engine.backends.architectures import IMAGE_CONFIGS
from tokenpace.engine.backends.base import Feed
from tokenpace.engine.backends.openvino import exports
from tokenpace.engine.backends.openvino.encoder import ENCODER_FILES, read_encoder_config
from tokenpace.engine.backends.openvino.exporter import USUAL_TRANSFORMERS, export, install_libraries
from tokenpace.engine.backends.openvino.exports import EMBEDDINGS_XML, LAYER_EMBEDDINGS_XML, PER_CHANNEL
from tokenpace.engine.backends.openvino.inputs import TokenInputs
from tokenpace.engine.backends.provider import RECIPE_FILE, ConversionJob
from tokenpace.engine.core.files import read_json
from tokenpace.engine.core.precision import FP16, FP32
from tokenpace.engine.presets import built_in_texts
from tokenpace.engine.text.tokenizer import PIPELINE, has_tokenizer, load_tokenizer

_SMALLEST_GROUP = 16


def convert(job: ConversionJob) -> Path:
    if job.source.is_encoder:  # an encoder that cannot be run is refused before the work
        read_encoder_config(job.source.name, job.weights)
    dtype = FP32 if job.precision.exact else FP16
    exported = job.stored(dtype)
    written = {job.precision} if exported else {job.precision, dtype}
    job.check_disk(sum(job.source.weight_bytes(precision) or 0 for precision in written))
    # Export and compression run in separate processes, so that torch's copy of the weights is freed in between.
    if exported is None:
        exported = job.workspace / "exported"
        job.run(
            export,
            libraries=str(install_libraries(job.job, exports.EXPORTED.get(job.source.model_type, USUAL_TRANSFORMERS))),
            source=str(job.weights),
            output=str(exported),
            dtype=dtype.name,
            multi_part=job.source.model_type in exports.MULTI_PART,
            trust_remote_code=job.trust_remote_code,
            encoder=job.source.is_encoder,
        )
        for name in (*IMAGE_CONFIGS, *ENCODER_FILES):  # the exporter alters or omits these files
            (exported / name).unlink(missing_ok=True)
            if (job.weights / name).is_file():
                (exported / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(job.weights / name, exported / name)
    if not job.recipe:
        return exported
    compressed = job.workspace / "compressed"
    # The exporter alters its copy of tokenizer.json, so that copy is used only if the model has none of its own.
    tokenizer = job.weights if (job.weights / PIPELINE).is_file() else exported
    job.run(compress, source=str(exported), output=str(compressed), options=job.recipe, tokenizer=str(tokenizer))
    return compressed


def fitting_group_size(widths: Iterable[int], wanted: int) -> int:
    """Returns the largest of wanted, wanted / 2, … that divides every layer's width, or else PER_CHANNEL."""
    widths = set(widths)
    while wanted >= _SMALLEST_GROUP:
        if all(width % wanted == 0 for width in widths):
            return wanted
        wanted //= 2
    return PER_CHANNEL


def compress(
    report: Callable[[str], None], source: str, output: str, options: dict[str, Any], tokenizer: str | None = None
) -> None:
    """Writes a quantised copy of the source. `tokenizer` is the folder of the tokenizer for the calibration texts."""
    main = exports.main_graph(Path(source))
    tables = [xml for xml in (EMBEDDINGS_XML, LAYER_EMBEDDINGS_XML) if Path(source, xml).is_file()]
    # A vision encoder stays in 16 bits: it runs once for a picture, and no quality figure would show its loss.
    shutil.copytree(source, output, ignore=shutil.ignore_patterns(*exports.with_weights([main.name, *tables])))
    tokenizer_folder = Path(tokenizer or source)
    # This keeps NNCF to NumPy on one core. By default it would take every core from a running chat.
    os.environ["NNCF_DISABLE_OPTIMIZED_COMPRESSION"] = "1"
    import nncf
    import openvino as ov

    core = ov.Core()
    for xml in tables:  # in int8, as NNCF does for the embeddings of a single-graph model
        table = nncf.compress_weights(core.read_model(Path(source, xml)))
        ov.save_model(table, Path(output, xml), compress_to_fp16=False)
    model = core.read_model(main)
    recipe = dict(options)
    if not has_tokenizer(tokenizer_folder):  # calibration needs a tokenizer
        recipe = {name: value for name, value in recipe.items() if name not in ("calibration", "scale_estimation")}
    note = ""
    if "group_size" in recipe:
        size = recipe["group_size"] = fitting_group_size(_layer_widths(model), options["group_size"])
        note = " per channel" if size == PER_CHANNEL else f" in groups of {size}"
        if size != options["group_size"]:
            note += f", as {options['group_size']} does not divide this model's widths"
    report(f"compressing the weights{note}")
    arguments = {**recipe, "mode": nncf.CompressWeightsMode(recipe["mode"])}
    if texts := arguments.pop("calibration", None):
        config = read_json(Path(source, "config.json"))
        inputs = TokenInputs(model, config, lambda xml: core.compile_model(Path(source, xml), "CPU"))
        arguments["dataset"] = nncf.Dataset(list(_calibration_inputs(model, inputs, tokenizer_folder, texts)))
    model = nncf.compress_weights(model, **arguments)
    report("saving")
    ov.save_model(model, Path(output, main.name), compress_to_fp16=False)
    Path(output, RECIPE_FILE).write_text(json.dumps(recipe))


def _calibration_inputs(model: Any, inputs: TokenInputs, folder: Path, texts: str) -> Iterable[dict[str, Any]]:
    tokenizer = load_tokenizer(folder)
    wanted = {port.get_any_name() for port in model.inputs}
    for text in built_in_texts(texts).values():
        offered = inputs.batch_of_one(Feed(0, 0, tokenizer.encode(text, True)))
        yield {name: offered[name] for name in wanted}


def _layer_widths(model: Any) -> Iterable[int]:
    for node in model.get_ops():
        if node.get_type_name() != "MatMul":
            continue
        weights = node.input_value(1).get_node()
        while weights.get_type_name() == "Convert":
            weights = weights.input_value(0).get_node()
        if weights.get_type_name() == "Constant" and len(weights.shape) > 1:
            yield list(weights.shape)[-1 if node.get_attributes()["transpose_b"] else -2]
