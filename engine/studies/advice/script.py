"""A short program that runs a target with transformers or optimum-intel alone."""

from tokenpace.engine.models.hub import folder_of
from tokenpace.engine.models.loading import read_tokenizer
from tokenpace.engine.models.placer import Placed

PROMPT = "Name three rivers."
MAX_TOKENS = 64
_DTYPES = {"fp32": "float32", "bf16": "bfloat16"}
_QUANTIZATION = {
    "int8": "load_in_8bit=True",
    "int4": 'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float16',
}
_EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}


def write_script(placed: Placed, fallback_template: str | None) -> str:
    """Names and paths go in through `repr`, so that none can become code."""
    source, files, target = placed.ready.source, placed.ready.files, placed.option.target
    trust = ", trust_remote_code=True" if files.trust_remote_code else ""
    place = "name"
    if target.device_kind == "openvino":
        imports = ["from optimum.intel import OVModelForCausalLM", "from transformers import AutoTokenizer"]
        name = f"{str(files.folder)!r}  # or an exported copy"
        options = f"device={target.device.partition(':')[2] or 'CPU'!r}"
        options += f", ov_config={_EXACT}" if target.precision == "fp32" else ""
        loader, to_device = "OVModelForCausalLM", ""
    else:
        classes = "AutoModelForCausalLM, AutoTokenizer"
        options = f"dtype=torch.{_DTYPES.get(target.precision, 'float16')}, device_map={target.device!r}"
        if target.precision in _QUANTIZATION:
            classes += ", BitsAndBytesConfig"
            options += f", quantization_config=BitsAndBytesConfig({_QUANTIZATION[target.precision]})"
        imports, name = ["import torch", f"from transformers import {classes}"], repr(source.name)
        place += f", revision={source.revision!r}" if source.on_hub and files.folder == folder_of(source) else ""
        loader, to_device = "AutoModelForCausalLM", ".to(model.device)"
    tokenizer_folder = placed.ready.tokenizer_folder
    tokenizer_place = place if tokenizer_folder == files.folder else repr(str(tokenizer_folder))
    own_template = read_tokenizer(tokenizer_folder, files.trust_remote_code).chat_template
    encoding = [f'inputs = tokenizer({PROMPT!r}, return_tensors="pt"){to_device}']
    if own_template or fallback_template:
        encoding = [
            *([] if own_template else [f"tokenizer.chat_template = {fallback_template!r}"]),
            f'chat = [{{"role": "user", "content": "{PROMPT}"}}]',
            f'inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt"){to_device}',
        ]
    lines = [
        *imports,
        "",
        f"name = {name}",
        f"tokenizer = AutoTokenizer.from_pretrained({tokenizer_place}{trust})",
        f"model = {loader}.from_pretrained({place}, {options}{trust})",
        *encoding,
        f"output = model.generate(**inputs, max_new_tokens={MAX_TOKENS}, do_sample=False)",
        'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
    ]
    return "\n".join(lines) + "\n"
