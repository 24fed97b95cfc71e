"""Describes PyTorch's devices and precisions. This backend runs a model's own files, and quantises them on load."""

import ctypes
import logging
import multiprocessing
import re
import sys
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from tokenpace.engine.backends.architectures import loader_name
from tokenpace.engine.backends.provider import Effort, ModelFiles, Provider, ReadyModel
from tokenpace.engine.backends.pytorch import AMPERE
from tokenpace.engine.backends.script import generate_script
from tokenpace.engine.backends.source import BITSANDBYTES, FP8, MXFP4, NF4_BYTES, Source
from tokenpace.engine.core.devices import Device, DeviceTraits
from tokenpace.engine.core.environment import environment
from tokenpace.engine.core.errors import ModelError
from tokenpace.engine.core.machine import cpu_name, installed_version
from tokenpace.engine.core.precision import BF16, FP16, FP32, INT4, INT8, Precision

if TYPE_CHECKING:
    from tokenpace.engine.backends.base import Backend

log = logging.getLogger(__name__)

_CUDA = re.compile(r"cuda(:(0|[1-9]\d{0,2}))?", re.ASCII)
_GPU_SPEED_UP = 10
_HALF_PRECISION_PREFILL_TOKEN_S = 0.1


class PyTorchProvider(Provider):
    name, label = "pytorch", "PyTorch"
    precisions = (
        replace(FP32, recipe={"dtype": "float32"}),
        replace(FP16, recipe={"dtype": "float16"}),
        replace(BF16, recipe={"dtype": "bfloat16"}),
        replace(INT8, recipe={"bitsandbytes": {"load_in_8bit": True}}),
        replace(INT4, recipe={"bitsandbytes": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}}),
    )
    libraries = ("torch", "bitsandbytes")
    library_bytes = 900 * 10**6
    reads_quantised = (BITSANDBYTES, FP8, MXFP4)
    reserved_names = r"cuda\d*"
    device_names = ("cpu", "cuda", "cuda:N")

    def traits(self, device: str) -> DeviceTraits | None:
        own = DeviceTraits(device, f"PyTorch {device.upper().replace(':', ' ')}", self.name, self.precisions)
        if device == "cpu":
            return replace(own, label=self.label, preferred=("fp32", "bf16", "int8", "int4"), auto_rank=30, is_cpu=True)
        if _CUDA.fullmatch(device):
            # LLM.int8 waits for the GPU at every layer to find outliers. fp32 is for models that overflow fp16.
            preferred = ("bf16", "fp16", "int4", "int8", "fp32")
            return replace(own, preferred=preferred, auto_rank=10, own_memory=True, hosted_gpu=True)
        return None

    def find_devices(self) -> list[Device]:
        quantised = dict.fromkeys(("int8", "int4"), "on the CPU, int8 and int4 run through OpenVINO")
        missing = None if find_spec("torch") else "torch is not installed"
        return [*_cuda_devices(), Device("cpu", f"PyTorch on {cpu_name()}", missing, quantised)]

    def free_memory(self, device: str) -> int:
        if environment().zero_gpu and not multiprocessing.parent_process():  # every load calls this first
            raise ModelError(
                "ZeroGPU lends its GPU for one reply at a time, and this needs to keep it. Choose a target on the CPU."
            )
        from torch import cuda

        return cuda.mem_get_info(device)[0] + cuda.memory_reserved(device) - cuda.memory_allocated(device)

    def release_memory(self, device: str) -> None:
        import torch

        torch.cuda.empty_cache()

    def problems(self) -> list[str]:
        return [] if installed_version("torch") else ["torch is not installed. Install requirements.txt."]

    def why_not(self, source: Source, device: Device, precision: Precision) -> str | None:
        in_fp16 = precision.name == "fp16" or (precision.quantised and "bf16" in device.missing_precisions)
        if in_fp16 and source.model_type.startswith("gemma"):
            return "Gemma's activations overflow fp16, in which this would be computed"
        if packed := source.quantisation:
            if packed.precision:
                if precision.name != packed.precision:
                    return f"this checkpoint is in {packed.precision} already, by {packed.label}"
                return None if find_spec("bitsandbytes") else "bitsandbytes is not installed"
            if precision.quantised:
                return f"its {packed.label} weights are expanded as they load, and cannot be quantised again"
        return super().why_not(source, device, precision)

    def weight_bytes(self, source: Source, precision: Precision) -> int | None:
        if not (precision.quantised and source.parameters):
            return super().weight_bytes(source, precision)
        # bitsandbytes leaves the embeddings, the output layer and a mixture's stacked experts in 16 bits.
        wide = min(source.parameters, source.embedding_parameters + source.expert_parameters)
        each = NF4_BYTES if precision.bits == 4 else precision.bytes_per_parameter
        return int(wide * BF16.bytes_per_parameter + (source.parameters - wide) * each)

    def effort(self, source: Source, device: str, precision: Precision) -> Effort:
        usual = Effort()
        if device != "cpu":
            return Effort(usual.prefill_token_s / _GPU_SPEED_UP, usual.decode_token_s / _GPU_SPEED_UP)
        return usual if precision.exact else Effort(prefill_token_s=_HALF_PRECISION_PREFILL_TOKEN_S)

    def import_library(self) -> None:
        import_module("tokenpace.engine.backends.pytorch.model")

    def open(self, files: ModelFiles) -> "Backend":
        from tokenpace.engine.backends.pytorch.model import open_backend

        return open_backend(files)

    def write_script(self, ready: ReadyModel, fallback_template: str | None) -> str:
        source, files = ready.source, ready.files
        half = "(torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16)"
        dtype = half if files.precision.quantised else f"torch.{files.precision.recipe['dtype']}"
        loader = loader_name(source.config)
        classes, options = loader, f"dtype={dtype}, device_map={files.target.device!r}"
        if quantization := files.precision.recipe.get("bitsandbytes"):
            arguments = ", ".join(f"{name}={value!r}" for name, value in quantization.items())
            classes += ", BitsAndBytesConfig"
            options += f", quantization_config=BitsAndBytesConfig({arguments}, bnb_4bit_compute_dtype={dtype})"
        if (packed := source.quantisation) and packed.method in (FP8, MXFP4):  # or it would fetch kernels
            expanding = "FineGrainedFP8Config" if packed.method == FP8 else "Mxfp4Config"
            classes, options = f"{classes}, {expanding}", f"{options}, quantization_config={expanding}(dequantize=True)"
        return generate_script(
            ready,
            fallback_template,
            imports=["import torch", f"from transformers import {classes}"],
            name=repr(source.folder or source.name),
            loader=loader,
            options=options,
            place=f"name, revision={source.revision!r}" if source.on_hub else "name",
            to_device=".to(model.device)",
        )


def _cuda_devices() -> list[Device]:
    def missing(reason: str) -> list[Device]:
        return [Device("cuda", "PyTorch on an NVIDIA GPU", reason)]

    try:  # spares a machine without a GPU the seconds that importing torch takes
        if not environment().zero_gpu:
            ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        log.debug("No NVIDIA driver: %s", error)
        return missing("no NVIDIA driver is installed")
    if not find_spec("torch"):
        return missing("torch is not installed")
    import torch

    if not torch.cuda.is_available():
        return missing("the driver offers no usable GPU" if torch.version.cuda else "this torch was built without CUDA")
    devices = []
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        unusable = _why_no_kernels(gpu.major * 10 + gpu.minor, torch.cuda.get_arch_list())
        lacking = {} if gpu.major >= AMPERE else {"bf16": "this GPU predates bf16"}
        if not find_spec("bitsandbytes"):
            lacking |= dict.fromkeys(("int8", "int4"), "bitsandbytes is not installed")
        devices.append(Device(f"cuda:{index}", f"PyTorch on {gpu.name}", unusable, lacking, gpu.total_memory))
    return devices


def _why_no_kernels(capability: int, built_for: list[str]) -> str | None:
    """Checks that torch was built for this GPU. sm_86 runs on later GPUs of its generation, compute_86 on any later."""
    builds = [(match[1], int(match[2])) for name in built_for if (match := re.match(r"(sm|compute)_(\d+)", name))]
    runs = (number <= capability and (kind == "compute" or number // 10 == capability // 10) for kind, number in builds)
    if not builds or any(runs):
        return None
    return f"this torch has no kernels for its compute capability, {capability / 10}, so install a build that has"
