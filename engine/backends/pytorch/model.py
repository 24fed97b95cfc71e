"""Loads a transformers model onto the CPU or a GPU, and holds what the paged and the plain backend share."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
import transformers.modeling_utils  # now, so that its memory is not counted as the first model's

from tokenpace.engine.backends.base import Backend, Logits
from tokenpace.engine.backends.failures import OutOfMemory
from tokenpace.engine.backends.files import ModelFiles
from tokenpace.engine.backends.model_types import loader_name
from tokenpace.engine.backends.openmp import SpinGuard
from tokenpace.engine.backends.pytorch import AMPERE, private, vision
from tokenpace.engine.backends.quantised import FP8, MXFP4, quantisation_of
from tokenpace.engine.core.files import read_json
from tokenpace.engine.core.machine import cpu_name
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.precision import Precision
from tokenpace.engine.core.run import Runtime
from tokenpace.engine.text.image_tokens import Features, Tile

_DTYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_FEW_ROWS = 32
_BUILT_IN_KERNELS = (None, "eager", "sdpa", "grouped_mm", "batched_mm")
_DEFAULT_THREADS = torch.get_num_threads()


def load_model(files: ModelFiles) -> Any:
    device = torch.device(files.target.device)
    options = precision_options(files.precision, device)
    torch.ones(1, device=device).add_(1).item()  # a GPU that cannot compute fails now, and not in the first reply
    model = load_weights(files.folder, files.trust_remote_code, device_map={"": device}, **options)
    if device.type == "cpu" and model.dtype == torch.float32 and private.has_onednn_linear():
        for module in model.modules():
            if type(module) is torch.nn.Linear:
                module.__class__ = _DecodingLinear
    return model


class _DecodingLinear(torch.nn.Linear):
    """For a few rows in fp32, oneDNN reads the weights faster than the BLAS that torch would use."""

    def forward(self, rows: Any) -> Any:
        if 0 < rows.numel() <= _FEW_ROWS * self.in_features:
            return private.onednn_linear(rows, self.weight, self.bias)
        return super().forward(rows)


class TorchBackend(Backend):
    """The part of a PyTorch backend that does not depend on how the KV state is kept."""

    takes_images = True

    def __init__(self, model: Any, files: ModelFiles, has_kv_cache: bool) -> None:
        super().__init__()
        self._model = model
        self._device, self._on_cuda = model.device, files.target.traits.own_memory
        self._threads = files.threads or _DEFAULT_THREADS
        self._spin_guard = SpinGuard(1 if self._on_cuda else self._threads)
        self.vocab_size = model.get_input_embeddings().weight.shape[0]
        self.runtime = self._describe(has_kv_cache)
        self.warnings = tuple(_notices(model, files.precision))
        if self._on_cuda:
            self.device_memory_bytes = model.get_memory_footprint()
            self.chunk_tokens, self.proposal_cost = 512, 0.05

    def encode_tile(self, tile: Tile) -> Features:
        self._use_own_threads()
        with self._explaining_memory():
            return vision.encode_tile(self._model, tile)

    def peak_device_memory(self) -> int | None:
        if not self._on_cuda:
            return None
        peak = torch.cuda.max_memory_allocated(self._device)
        torch.cuda.reset_peak_memory_stats(self._device)
        return peak

    @contextmanager
    def _explaining_memory(self) -> Iterator[None]:
        """Turns torch's out-of-memory error into ours, after freeing the tensors of the step that failed."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            traceback.clear_frames(error.__traceback__)
            torch.cuda.empty_cache()
            raise OutOfMemory from error

    def _use_own_threads(self) -> None:
        self._spin_guard.adapt()
        if torch.get_num_threads() != self._threads:  # torch has one setting for all models
            torch.set_num_threads(self._threads)

    def _tensor(self, values: Any) -> Any:
        return torch.as_tensor(values, dtype=torch.int64).to(self._device)

    def _describe(self, has_kv_cache: bool) -> Runtime:
        model = self._model
        compute = _DTYPE_NAMES.get(model.dtype, str(model.dtype))
        weights, details = compute, {"attention": private.attention_of(model.config), "paged": self.rewinds}
        if getattr(model, "is_loaded_in_8bit", False):
            weights, details["quantization"] = "int8", "bitsandbytes LLM.int8"
        elif getattr(model, "is_loaded_in_4bit", False):
            weights, details["quantization"] = "int4", "bitsandbytes NF4"
        elif getattr(model, "is_quantized", False):
            weights = "quantized"
            details["quantization"] = type(model.config.quantization_config).__name__
        return Runtime(
            backend="pytorch",
            device_name=torch.cuda.get_device_name(self._device) if self._on_cuda else cpu_name(),
            weights=weights,
            compute=compute,
            kv_cache=compute if has_kv_cache else None,
            threads=None if self._on_cuda else self._threads,
            details=details,
        )


def to_host(logits: Any) -> Logits:
    """Copies the logits to the host. That waits for the GPU, so a clock that is read afterwards is accurate."""
    return logits.float().cpu().numpy()


def has_flash_kernel(model: Any, files: ModelFiles) -> bool:
    """Says whether torch's flash attention can run on this model's device and in its type."""
    if not files.target.traits.own_memory or model.dtype not in (torch.float16, torch.bfloat16):
        return False
    is_built = torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(files.target.device)[0] >= AMPERE


def disable_cudnn_attention() -> None:
    """torch prefers cuDNN's attention on recent GPUs, but that makes a new plan for each shape, and so at each step."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def load_weights(folder: Path, trust_remote_code: bool, **options: Any) -> Any:
    """Loads a model from a folder. It fetches nothing, and runs no code from the Hub unless that is trusted."""
    transformers.utils.logging.disable_progress_bar()
    disable_cudnn_attention()
    config = read_json(folder / "config.json")
    with nullcontext() if trust_remote_code else private.without_hub_kernels():
        model, report = getattr(transformers, loader_name(config)).from_pretrained(
            folder,
            weights_only=True,
            local_files_only=True,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            **options | _built_in_kernels(config),
        )
    if missing := sorted(report["missing_keys"]):
        # transformers would fill them with random numbers and carry on.
        raise ValueError(f"its files lack {len(missing)} of its weights, such as {missing[0]}")
    return model.eval()


def _built_in_kernels(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the options that keep a checkpoint's config from asking for kernels on the Hub."""
    options: dict[str, Any] = {}
    expanding = {FP8: transformers.FineGrainedFP8Config, MXFP4: transformers.Mxfp4Config}
    if (packed := quantisation_of(config)) and packed.method in expanding:
        options["quantization_config"] = expanding[packed.method](dequantize=True)
    parts = [config, *(part for part in config.values() if isinstance(part, dict))]
    for name in ("attn_implementation", "experts_implementation"):
        if any(part.get(key) not in _BUILT_IN_KERNELS for part in parts for key in (name, f"_{name}")):
            options[name] = None
    return options


def precision_options(precision: Precision, device: Any) -> dict[str, Any]:
    if not precision.quantised:
        return {"dtype": getattr(torch, precision.recipe["dtype"])}
    # Some models' activations overflow fp16.
    has_bf16 = device.type != "cuda" or torch.cuda.get_device_capability(device)[0] >= AMPERE
    dtype = torch.bfloat16 if has_bf16 else torch.float16
    private.quieten_int8_casts()
    config = transformers.BitsAndBytesConfig(**precision.recipe["bitsandbytes"], bnb_4bit_compute_dtype=dtype)
    return {"dtype": dtype, "quantization_config": config}


def _notices(model: Any, precision: Precision) -> Iterator[str]:
    stacked = (weights for weights in model.parameters() if weights.ndim == 3 and weights.is_floating_point())
    if precision.quantised and (share := sum(weights.numel() for weights in stacked) / model.num_parameters()) > 0.1:
        kept = f"bitsandbytes does not quantise a mixture's experts, so {share:.0%} of the weights stay in 16 bits."
        yield Notice(kept, "experts_not_quantised")
