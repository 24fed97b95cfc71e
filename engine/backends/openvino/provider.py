"""Describes OpenVINO's devices, precisions and recipes. It runs an existing export, or converts the model once."""

import re
from collections.abc import Collection
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from tokenpace.engine.backends.architectures import is_multimodal
from tokenpace.engine.backends.openvino import exports
from tokenpace.engine.backends.openvino.exporter import EXPORTER_TRANSFORMERS, install_libraries
from tokenpace.engine.backends.openvino.exports import describe_weights, graphs_in, with_weights
from tokenpace.engine.backends.openvino.kernel import build
from tokenpace.engine.backends.provider import (
    ConversionJob,
    Effort,
    Fetch,
    ModelFiles,
    Preparation,
    Provider,
    ReadyModel,
    precision_of,
)
from tokenpace.engine.backends.script import generate_script
from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.devices import Device, DeviceTraits
from tokenpace.engine.core.machine import cpu_name, installed_version
from tokenpace.engine.core.precision import BF16, FP16, FP32, INT4, INT8, Precision
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import Target
from tokenpace.engine.presets import RecipePreset

if TYPE_CHECKING:
    from tokenpace.engine.backends.base import Backend

CALIBRATION = {"calibration": "calibration", "scale_estimation": True}
# Calibration runs the model in fp16, and a machine that needs int4 for a large model lacks the memory for that.
MAX_CALIBRATED_PARAMETERS = 10**9
FIRST_TORCH_WITHOUT_TRACE = (2, 16)

_CALIBRATE = "calibrate"  # a recipe's key that overrides MAX_CALIBRATED_PARAMETERS
_DEVICE = re.compile(r"openvino(:CPU|:(?P<unit>(GPU|NPU)(\.\d{1,3})?))?", re.ASCII)
# `auto` tries the fastest precision that loses little, then a smaller one, then whatever an export offers.
_PREFERRED = ("int8", "int4", "fp16", "bf16", "fp32")
# The measured memory, as a multiple of the weights. OpenVINO keeps a repacked copy of them beside the mapped file.
_COPIES, _EXACT_COPIES, _KERNEL_COPIES = 2.8, 2.0, 1.15
# The times are in seconds per billion parameters, on two cores. The dictionaries' keys are bits per weight.
_EXPORT_S, _COMPRESS_S, _CALIBRATE_S = 40.0, 30.0, 200.0
_DECODE_TOKEN_S = {32: 0.19, 16: 0.1, 8: 0.075, 4: 0.08}
_KERNEL_DECODE_TOKEN_S, _KERNEL_PREFILL_TOKEN_S = {8: 0.038, 4: 0.029}, {8: 0.008, 4: 0.006}


class OpenVINOProvider(Provider):
    name, label = "openvino", "OpenVINO"
    precisions = (
        FP32,
        FP16,
        BF16,
        replace(INT8, recipe={"mode": "int8_asym"}),
        # Measured in docs/quality.md.
        replace(INT4, recipe={"mode": "int4_asym", "group_size": 64, "ratio": 0.8, "awq": True}),
    )
    libraries = ("openvino", "nncf")
    converts = True
    export_patterns = ("openvino_model.*", "openvino_*_model.*")
    reserved_names = "openvino"
    device_names = ("openvino", "openvino:GPU", "openvino:NPU")

    def traits(self, device: str) -> DeviceTraits | None:
        if not (match := _DEVICE.fullmatch(device)):
            return None
        own = DeviceTraits(device, f"OpenVINO {match['unit']}", self.name, self.precisions, _PREFERRED)
        own = replace(own, converts=True, takes_recipes=True)
        return own if match["unit"] else replace(own, name="openvino", label=self.label, auto_rank=20, is_cpu=True)

    def find_devices(self) -> list[Device]:
        import openvino

        core = openvino.Core()
        names = {name: core.get_property(name, "FULL_DEVICE_NAME").strip() for name in core.available_devices}
        no_bf16 = {"bf16": "OpenVINO's 16-bit weights are fp16"}
        devices = [Device("openvino", f"OpenVINO on {names.get('CPU', cpu_name())}", None, no_bf16)]
        for kind in ("GPU", "NPU"):
            units = [name for name in names if name.startswith(kind)]
            lacking = no_bf16 | ({"fp32": "an NPU does not compute in fp32"} if kind == "NPU" else {})
            devices += [Device(f"openvino:{unit}", f"OpenVINO on {names[unit]}", None, lacking) for unit in units]
            if not units:
                reason = f"OpenVINO finds no Intel {kind}"
                devices.append(Device(f"openvino:{kind}", f"OpenVINO on an Intel {kind}", reason))
        return devices

    def problems(self) -> list[str]:
        missing = [name for name in (*self.libraries, "torchvision") if not installed_version(name)]
        problems = [f"{name} is not installed. Install requirements.txt." for name in missing]
        torch = installed_version("torch")
        if torch and tuple(int(part) for part in torch.split(".")[:2]) >= FIRST_TORCH_WITHOUT_TRACE:
            problems.append(f"torch {torch} cannot export to OpenVINO. Install the version in requirements.txt.")
        return problems

    def describe_kernel(self) -> str:
        return build.current_build().describe()

    def install(self, job: Job) -> None:
        """Fetches the exporter and compiles the kernel in advance, for example for a machine that will be offline."""
        build.forget_failure()
        build.finished_build(job)
        for transformers in EXPORTER_TRANSFORMERS:
            install_libraries(job, transformers)

    def follow_recipe(self, precision: Precision, recipe: RecipePreset) -> Precision:
        options = dict(precision.recipe) | recipe.model_dump(include={"awq", "all_layers"}, exclude_none=True)
        if recipe.symmetric:
            options["mode"] = f"{precision.base}_sym"
        if recipe.group_size is not None:
            options["group_size"] = recipe.group_size or exports.PER_CHANNEL
        if recipe.calibration is not None:
            options[_CALIBRATE] = recipe.calibration
        size = precision.bytes_per_parameter
        if recipe.int8_share is not None:
            options["ratio"] = round(1 - recipe.int8_share, 6)
            size += (precision.recipe["ratio"] - options["ratio"]) * (INT8.bits - INT4.bits) / 8
        return replace(precision, recipe=options, bytes_per_parameter=size)

    def find_exports(self, files: Collection[str], fetch: Fetch) -> dict[str, str]:
        at_the_top = {describe_weights(fetch(xml)).precision: "" for xml in graphs_in(files, "")[:1]}
        return exports.precision_folders(files) | at_the_top

    def count_export_parameters(self, files: Collection[str], place: str, fetch: Fetch) -> int:
        return sum(describe_weights(fetch(_within(place, xml))).parameters for xml in graphs_in(files, place))

    def has_export(self, source: Source, precision: str) -> bool:
        return precision in source.exports and bool(graphs_in(source.files, source.exports[precision]))

    def why_not(self, source: Source, device: Device, precision: Precision) -> str | None:
        if source.model_type not in exports.EXPORTED:
            return f"OpenVINO's exporter does not take the {source.model_type[:60]} architecture"
        return super().why_not(source, device, precision)

    def memory_needed(self, source: Source, precision: Precision) -> int | None:
        copies = _KERNEL_COPIES if _uses_kernel(source, precision) else _EXACT_COPIES if precision.exact else _COPIES
        return source.typical_memory(precision, self.weight_bytes(source, precision), copies)

    def effort(self, source: Source, device: str, precision: Precision) -> Effort:
        recipe = self.preparation(source, precision).recipe or {}
        bits, with_kernel = int(precision.bits), device == self.name and _uses_kernel(source, precision)
        return Effort(
            prefill_token_s=_KERNEL_PREFILL_TOKEN_S[bits] if with_kernel else Effort.prefill_token_s,
            decode_token_s=(_KERNEL_DECODE_TOKEN_S if with_kernel else _DECODE_TOKEN_S)[bits],
            convert_s=_EXPORT_S + (_CALIBRATE_S if "calibration" in recipe else _COMPRESS_S if recipe else 0),
            # The compile cache is as large as the weights, where there is one.
            kept_bytes=(self.weight_bytes(source, precision) or 0) * (1 if bits == 16 or with_kernel else 2),
            temporary_bytes=(self.weight_bytes(source, FP16) or 0) if precision.quantised else 0,
        )

    def preparation(self, source: Source, precision: Precision) -> Preparation:
        if self.has_export(source, precision.name):
            place = source.exports[precision.name]
            weights = with_weights(graphs_in(source.files, place))
            return Preparation([_within(place, name) for name in weights], weights, place)
        recipe = dict(precision.recipe)
        by_default = precision.bits == INT4.bits and 0 < (source.parameters or 0) <= MAX_CALIBRATED_PARAMETERS
        if recipe.pop(_CALIBRATE, by_default):
            recipe |= CALIBRATION
        return Preparation(source.weight_files, with_weights(exports.exported_graphs(source)), recipe=recipe)

    def convert(self, job: ConversionJob) -> Path:
        from tokenpace.engine.backends.openvino.conversion import convert

        if job.precision.quantised:  # The kernel compiles while the model converts.
            build.start_build()
        return convert(job)

    def kernel(self, job: Job, target: Target, wait: bool = True) -> str | None:
        if target.device != self.name or not precision_of(target).quantised:
            return None
        return (build.finished_build(job) if wait else build.start_build()).name

    def import_library(self) -> None:
        import_module("tokenpace.engine.backends.openvino.model")

    def open(self, files: ModelFiles) -> "Backend":
        from tokenpace.engine.backends.openvino.model import open_backend

        return open_backend(files)

    def write_script(self, ready: ReadyModel, fallback_template: str | None) -> str:
        files = ready.files
        options = f"device={exports.device_of(files.target)!r}"
        loader = "OVModelForCausalLM" if exports.MODEL_XML in files.weights else "OVModelForVisualCausalLM"
        return generate_script(
            ready,
            fallback_template,
            imports=[f"from optimum.intel import {loader}  # pip install optimum-intel"],
            name=f"{str(files.folder)!r}  # or an exported copy",
            loader=loader,
            options=options + (f", ov_config={exports.EXACT_CONFIG}" if files.precision.exact else ""),
        )


def _uses_kernel(source: Source, precision: Precision) -> bool:
    """Says whether nearly all the weights go to Tokenpace's kernel. Experts and picture encoders stay with OpenVINO."""
    return not (source.experts or is_multimodal(source.config)) and build.is_expected(precision.bits)


def _within(folder: str, name: str) -> str:
    return f"{folder}/{name}".lstrip("/")
