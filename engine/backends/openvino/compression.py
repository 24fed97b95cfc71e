"""Weight compression with NNCF. Runs only in a child process."""

import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from tokenpace.engine.backends.files import RECIPE_FILE
from tokenpace.engine.backends.openvino.exports import MODEL_BIN, MODEL_XML, PER_CHANNEL
from tokenpace.engine.presets import built_in_texts
from tokenpace.engine.text.tokenizer import has_tokenizer, load_tokenizer

_SMALLEST_GROUP = 16


def fitting_group_size(widths: Iterable[int], wanted: int) -> int:
    """The largest of wanted, wanted / 2, … that divides every layer's width."""
    widths = set(widths)
    while wanted >= _SMALLEST_GROUP:
        if all(width % wanted == 0 for width in widths):
            return wanted
        wanted //= 2
    return PER_CHANNEL


def compress(
    report: Callable[[str], None], source: str, output: str, options: dict[str, Any], tokenizer: str | None = None
) -> None:
    """`tokenizer` is the folder of the one that reads the calibration texts, if not the source."""
    shutil.copytree(source, output, ignore=shutil.ignore_patterns(MODEL_XML, MODEL_BIN))
    tokenizer_folder = Path(tokenizer or source)
    # Plain NumPy on one core. By default NNCF compiles native kernels and takes every core from a running chat.
    os.environ["NNCF_DISABLE_OPTIMIZED_COMPRESSION"] = "1"
    import nncf
    import openvino as ov

    model = ov.Core().read_model(Path(source, MODEL_XML))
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
        arguments["dataset"] = nncf.Dataset(list(_calibration_inputs(model, tokenizer_folder, texts)))
    model = nncf.compress_weights(model, **arguments)
    report("saving")
    ov.save_model(model, Path(output, MODEL_XML), compress_to_fp16=False)
    Path(output, RECIPE_FILE).write_text(json.dumps(recipe))


def _calibration_inputs(model: Any, folder: Path, texts: str) -> Iterable[dict[str, Any]]:
    tokenizer = load_tokenizer(folder)
    wanted = {port.get_any_name() for port in model.inputs}
    for text in built_in_texts(texts).values():
        ids = np.array([tokenizer.encode(text, True)])
        offered = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(ids.shape[1])[None],
            "beam_idx": np.zeros(1, dtype=np.int32),
        }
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
