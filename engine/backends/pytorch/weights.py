"""Loads a transformers model onto the CPU or a GPU, without fetching or running code that is not trusted."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
import transformers.modeling_utils  # now, so that its memory is not counted as the first model's

from tokenpace.engine.backends.architectures import loader_name
from tokenpace.engine.backends.provider import ModelFiles
from tokenpace.engine.backends.pytorch import AMPERE, private
from tokenpace.engine.backends.source import FP8, MXFP4, quantisation_of
from tokenpace.engine.core.files import read_json
from tokenpace.engine.core.precision import Precision

_FEW_ROWS = 32
_BUILT_IN_KERNELS = (None, "eager", "sdpa", "grouped_mm", "batched_mm")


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
    """Multiplies a few rows in fp32 with oneDNN, which reads the weights faster than torch's usual BLAS."""

    def forward(self, rows: Any) -> Any:
        if 0 < rows.numel() <= _FEW_ROWS * self.in_features:
            return private.onednn_linear(rows, self.weight, self.bias)
        return super().forward(rows)


def disable_cudnn_attention() -> None:
    """Turns off cuDNN's attention. torch prefers it on recent GPUs, but it builds a new plan at each decode step."""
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
