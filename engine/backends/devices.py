"""Which devices this machine has, and why the others are missing."""

import ctypes
import multiprocessing
import sys
from dataclasses import dataclass, field
from importlib.util import find_spec

from tokenpace.engine.core.environment import environment
from tokenpace.engine.core.errors import ModelError, brief
from tokenpace.engine.core.machine import available_memory, cpu_name, release_freed_memory
from tokenpace.engine.core.target import PRECISIONS

SYSTEM_MEMORY = "system"


@dataclass(frozen=True)
class Device:
    name: str
    label: str
    unavailable: str | None = None
    """The reason, if it is."""
    missing_precisions: dict[str, str] = field(default_factory=dict)
    """Precision → the reason."""
    memory_bytes: int | None = None
    """For a device with memory of its own."""

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]

    @property
    def precisions(self) -> list[str]:
        return [] if self.unavailable else [p for p in PRECISIONS if p not in self.missing_precisions]

    @property
    def memory_pool(self) -> str:
        return self.name if self.kind == "cuda" else SYSTEM_MEMORY


def find_devices() -> list[Device]:
    """In the order that `auto` prefers them."""
    openvino, *accelerators = _openvino_devices()
    return [*_cuda_devices(), openvino, _pytorch_cpu(), *accelerators]


def free_memory(pool: str) -> int:
    if pool == SYSTEM_MEMORY:
        return available_memory()
    if environment().zero_gpu and not multiprocessing.parent_process():  # every load asks this first
        raise ModelError(
            "ZeroGPU lends its GPU for one reply at a time, and this needs to keep it. Choose a target on the CPU."
        )
    import torch

    return torch.cuda.mem_get_info(pool)[0] + torch.cuda.memory_reserved(pool) - torch.cuda.memory_allocated(pool)


def release_memory(pool: str) -> None:
    release_freed_memory()
    if pool != SYSTEM_MEMORY:
        import torch

        torch.cuda.empty_cache()


def _pytorch_cpu() -> Device:
    quantised = dict.fromkeys(("int8", "int4"), "on the CPU, int8 and int4 run through OpenVINO")
    missing = None if find_spec("torch") else "torch is not installed"
    return Device("cpu", f"PyTorch on {cpu_name()}", missing, quantised)


def _cuda_devices() -> list[Device]:
    def missing(reason: str) -> list[Device]:
        return [Device("cuda", "PyTorch on an NVIDIA GPU", reason)]

    try:  # spares a machine without a GPU the seconds that importing torch takes
        if not environment().zero_gpu:
            ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return missing("no NVIDIA driver is installed")
    if not find_spec("torch"):
        return missing("torch is not installed")
    import torch

    if not torch.cuda.is_available():
        return missing("the driver offers no usable GPU" if torch.version.cuda else "this torch was built without CUDA")
    devices = []
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        lacking = {} if gpu.major >= 8 else {"bf16": "this GPU predates bf16"}
        if not find_spec("bitsandbytes"):
            lacking |= dict.fromkeys(("int8", "int4"), "bitsandbytes is not installed")
        devices.append(Device(f"cuda:{index}", f"PyTorch on {gpu.name}", None, lacking, gpu.total_memory))
    return devices


def _openvino_devices() -> list[Device]:
    try:
        import openvino

        core = openvino.Core()
        names = {name: core.get_property(name, "FULL_DEVICE_NAME").strip() for name in core.available_devices}
    except Exception as error:
        return [Device("openvino", "OpenVINO on the CPU", f"OpenVINO did not start ({brief(error)})")]
    no_bf16 = {"bf16": "OpenVINO's 16-bit weights are fp16"}
    devices = [Device("openvino", f"OpenVINO on {names.get('CPU', cpu_name())}", None, no_bf16)]
    for kind in ("GPU", "NPU"):
        units = [name for name in names if name.startswith(kind)]
        lacking = no_bf16 | ({"fp32": "an NPU does not compute in fp32"} if kind == "NPU" else {})
        devices += [Device(f"openvino:{unit}", f"OpenVINO on {names[unit]}", None, lacking) for unit in units]
        if not units:
            devices.append(
                Device(f"openvino:{kind}", f"OpenVINO on an Intel {kind}", f"OpenVINO finds no Intel {kind}")
            )
    return devices
