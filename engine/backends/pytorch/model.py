"""A transformers model on its device. CUDA and CPU differ only in where the tensors live."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
import transformers.modeling_utils  # now, so that its memory is not counted as the first model's

from tokenpace.engine.backends.base import Backend, Logits
from tokenpace.engine.backends.files import ModelFiles
from tokenpace.engine.backends.model_types import loader_name
from tokenpace.engine.backends.pytorch import FIRST_GPU_WITH_BF16, private, vision
from tokenpace.engine.core.files import read_json
from tokenpace.engine.core.machine import cpu_name
from tokenpace.engine.core.precision import Precision
from tokenpace.engine.core.run import Runtime
from tokenpace.engine.text.image_tokens import Features, Tile

_DTYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_FEW_ROWS = 32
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
    """What does not depend on how the KV state is kept."""

    takes_images = True

    def __init__(self, model: Any, files: ModelFiles, has_kv_cache: bool) -> None:
        super().__init__()
        self._model = model
        self._device = torch.device(files.target.device)
        self._on_cuda = self._device.type == "cuda"
        self._threads = files.threads or _DEFAULT_THREADS
        self.vocab_size = model.get_input_embeddings().weight.shape[0]
        self.runtime = self._describe(has_kv_cache)
        self.warnings = tuple(_caveats(model, files.precision))
        if self._on_cuda:
            self.device_memory_bytes = model.get_memory_footprint()
            self.chunk_tokens, self.proposal_cost = 512, 0.05

    def encode_tile(self, tile: Tile) -> Features:
        self._use_own_threads()
        return vision.encode_tile(self._model, tile)

    def peak_device_memory(self) -> int | None:
        if not self._on_cuda:
            return None
        peak = torch.cuda.max_memory_allocated(self._device)
        torch.cuda.reset_peak_memory_stats(self._device)
        return peak

    def _use_own_threads(self) -> None:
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
    """Copying waits for CUDA, so a clock read after this is true."""
    return logits.float().cpu().numpy()


def load_weights(folder: Path, trust_remote_code: bool, **options: Any) -> Any:
    transformers.utils.logging.disable_progress_bar()
    model, report = getattr(transformers, loader_name(read_json(folder / "config.json"))).from_pretrained(
        folder,
        weights_only=True,
        local_files_only=True,
        trust_remote_code=trust_remote_code,
        output_loading_info=True,
        **options,
    )
    if missing := sorted(report["missing_keys"]):
        # transformers would fill them with random numbers and carry on.
        raise ValueError(f"its files lack {len(missing)} of its weights, such as {missing[0]}")
    return model.eval()


def precision_options(precision: Precision, device: Any) -> dict[str, Any]:
    if not precision.quantised:
        return {"dtype": getattr(torch, precision.recipe["dtype"])}
    # Some models' activations overflow fp16.
    has_bf16 = device.type != "cuda" or torch.cuda.get_device_capability(device)[0] >= FIRST_GPU_WITH_BF16
    dtype = torch.bfloat16 if has_bf16 else torch.float16
    private.quieten_int8_casts()
    config = transformers.BitsAndBytesConfig(**precision.recipe["bitsandbytes"], bnb_4bit_compute_dtype=dtype)
    return {"dtype": dtype, "quantization_config": config}


def _caveats(model: Any, precision: Precision) -> Iterator[str]:
    if model.dtype == torch.float16 and model.config.model_type.startswith("gemma"):
        yield "Gemma's activations can overflow fp16, which gives empty or garbled replies. Prefer bf16 or fp32."
    stacked = (weights for weights in model.parameters() if weights.ndim == 3 and weights.is_floating_point())
    if precision.quantised and (share := sum(weights.numel() for weights in stacked) / model.num_parameters()) > 0.1:
        yield f"bitsandbytes does not quantise a mixture's experts, so {share:.0%} of the weights stay in 16 bits."
