"""Compresses an exported model's weights with NNCF. It runs only in a child process."""

import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tokenpace.engine.backends.base import Feed
from tokenpace.engine.backends.files import RECIPE_FILE
from tokenpace.engine.backends.openvino.exports import (
    EMBEDDINGS_XML,
    LAYER_EMBEDDINGS_XML,
    PER_CHANNEL,
    main_graph,
    with_weights,
)
from tokenpace.engine.backends.openvino.inputs import TokenInputs
from tokenpace.engine.core.files import read_json
from tokenpace.engine.presets import built_in_texts
from tokenpace.engine.text.tokenizer import has_tokenizer, load_tokenizer

_SMALLEST_GROUP = 16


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
    """Writes a compressed copy of the source. `tokenizer` is the folder of the one for the calibration texts."""
    main = main_graph(Path(source))
    tables = [xml for xml in (EMBEDDINGS_XML, LAYER_EMBEDDINGS_XML) if Path(source, xml).is_file()]
    # A vision encoder stays in 16 bits: it runs once for a picture, and no quality figure would show its loss.
    shutil.copytree(source, output, ignore=shutil.ignore_patterns(*with_weights([main.name, *tables])))
    tokenizer_folder = Path(tokenizer or source)
    # This keeps NNCF to NumPy on one core. By default it would take every core from a running chat.
    os.environ["NNCF_DISABLE_OPTIMIZED_COMPRESSION"] = "1"
    import nncf
    import openvino as ov

    core = ov.Core()
    for xml in tables:  # in int8, as NNCF keeps the embeddings of a model in one part
        ov.save_model(
            nncf.compress_weights(core.read_model(Path(source, xml))), Path(output, xml), compress_to_fp16=False
        )
    model = core.read_model(main)
    recipe = dict(options)
    if not has_tokenizer(tokenizer_folder):  # the texts cannot be read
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
