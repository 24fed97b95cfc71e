"""PyTorch through transformers. CUDA and CPU differ only in where the tensors live."""

import inspect
from pathlib import Path
from typing import Any

import torch
import transformers
import transformers.modeling_utils  # now, so that its memory is not counted as the first model's

from tokenpace.engine.backends.base import ModelFiles
from tokenpace.engine.machine import cpu_name
from tokenpace.engine.run import Runtime
from tokenpace.engine.sampler import Ids, Logits

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_DEFAULT_THREADS = torch.get_num_threads()
_CACHE_ARGUMENTS = ("past_key_values", "cache_params", "state")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


class PyTorchBackend:
    def __init__(self, files: ModelFiles) -> None:
        self._device = torch.device(files.target.device)
        self._threads = files.threads or _DEFAULT_THREADS
        self._model = load_weights(
            files.folder,
            files.trust_remote_code,
            device_map={"": self._device},
            **_precision_options(files.target.precision),
        )
        self._arguments = inspect.signature(self._model.forward).parameters
        self._cache_name = next((name for name in _CACHE_ARGUMENTS if name in self._arguments), None)
        self._cache: Any = None
        self.vocab_size: int | None = self._model.get_input_embeddings().weight.shape[0]
        self.device_memory_bytes = self._model.get_memory_footprint() if self._device.type == "cuda" else None
        self.has_cache = self._cache_name is not None
        layers = getattr(self._model.config.get_text_config(), "layer_types", None) or ()
        self.rope_switch = files.rope_switch
        self.plain_attention = (
            not self.rope_switch
            and self._cache_name == "past_key_values"
            and not getattr(self._model, "_is_stateful", False)
            and set(layers) <= _ATTENTION_LAYERS
        )
        self.runtime = self._describe()

    def reset(self) -> None:
        self._cache = None

    @torch.inference_mode()
    def forward(self, ids: Ids, mask: Ids, positions: Ids, keep: int = 1) -> Logits:
        if torch.get_num_threads() != self._threads:  # torch has one setting for all models
            torch.set_num_threads(self._threads)
        offered = {"position_ids": self._tensor(positions), "logits_to_keep": keep, "use_cache": self.has_cache}
        if self._cache_name == "past_key_values":
            offered["attention_mask"] = self._tensor(mask)
        if self._cache_name:
            offered[self._cache_name] = self._cache
        accepted = {name: value for name, value in offered.items() if name in self._arguments}
        output = self._model(input_ids=self._tensor(ids), **accepted)
        if self._cache_name:
            self._cache = output[self._cache_name]
        # Copying to the host waits for CUDA, so a clock read after this call is true.
        return output.logits[:, -keep:].float().cpu().numpy()

    @torch.inference_mode()
    def keep_rows(self, rows: Ids) -> None:
        self._cache.reorder_cache(self._tensor(rows))

    def peak_device_memory(self) -> int | None:
        if self._device.type != "cuda":
            return None
        peak = torch.cuda.max_memory_allocated(self._device)
        torch.cuda.reset_peak_memory_stats(self._device)
        return peak

    def close(self) -> None:
        self._model = self._cache = None

    def _tensor(self, array: Ids) -> Any:
        return torch.from_numpy(array).to(self._device)

    def _describe(self) -> Runtime:
        model = self._model
        compute = _DTYPE_NAMES.get(model.dtype, str(model.dtype))
        weights, details = compute, {"attention": model.config._attn_implementation}
        if getattr(model, "is_loaded_in_8bit", False):
            weights, details["quantization"] = "int8", "bitsandbytes LLM.int8"
        elif getattr(model, "is_loaded_in_4bit", False):
            weights, details["quantization"] = "int4", "bitsandbytes NF4"
        elif getattr(model, "is_quantized", False):
            weights = "quantized"
            details["quantization"] = type(model.config.quantization_config).__name__
        on_cuda = self._device.type == "cuda"
        return Runtime(
            backend="pytorch",
            device_name=torch.cuda.get_device_name(self._device) if on_cuda else cpu_name(),
            weights=weights,
            compute=compute,
            kv_cache=compute if self._cache_name == "past_key_values" else None,
            threads=None if on_cuda else self._threads,
            details=details,
        )


def load_weights(folder: Path, trust_remote_code: bool, **options: Any) -> Any:
    transformers.utils.logging.disable_progress_bar()
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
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


def _precision_options(precision: str) -> dict[str, Any]:
    if precision in _DTYPES:
        return {"dtype": _DTYPES[precision]}
    if precision == "int8":
        config = transformers.BitsAndBytesConfig(load_in_8bit=True)
    else:
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float16
        )
    return {"dtype": torch.float16, "quantization_config": config}
