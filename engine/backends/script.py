"""Writes the advisor's standalone Python script, for any model that has transformers' `generate`."""

from collections.abc import Sequence

from tokenpace.engine.backends.provider import ReadyModel
from tokenpace.engine.text.tokenizer import VERBATIM_CLASS, is_read_directly, load_tokenizer

PROMPT = "Name three rivers."
MAX_TOKENS = 64


def generate_script(
    ready: ReadyModel,
    fallback_template: str | None,
    *,
    imports: Sequence[str],
    name: str,
    loader: str,
    options: str,
    place: str = "name",
    to_device: str = "",
) -> str:
    """Returns the script. Keyword arguments are pasted in as code, so callers must `repr` any name or path in them."""
    files = ready.files
    trust = ", trust_remote_code=True" if files.trust_remote_code else ""
    tokenizer_place = place if ready.tokenizer_folder == files.folder else repr(str(ready.tokenizer_folder))
    tokenizer = load_tokenizer(ready.tokenizer_folder, files.trust_remote_code)
    own_template, tokenizer_class, remark = tokenizer.chat_template, "AutoTokenizer", ""
    if is_read_directly(ready.tokenizer_folder, files.trust_remote_code):
        tokenizer_class, remark = VERBATIM_CLASS, "  # AutoTokenizer may split text differently"
    if fallback_template and not own_template:  # the template may use special tokens that this class does not define
        tokenizer_place += "".join(
            f", {role}={token!r}"
            for role, token in tokenizer.named_tokens.items()
            if role in ("bos_token", "eos_token")
        )
    encoding = [f'inputs = tokenizer({PROMPT!r}, return_tensors="pt"){to_device}']
    if own_template or fallback_template:
        encoding = [
            *([] if own_template else [f"tokenizer.chat_template = {fallback_template!r}"]),
            f'chat = [{{"role": "user", "content": "{PROMPT}"}}]',
            f'inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt"){to_device}',
        ]
    lines = [
        *imports,
        f"from transformers import {tokenizer_class}{remark}",
        "",
        f"name = {name}",
        f"tokenizer = {tokenizer_class}.from_pretrained({tokenizer_place}{trust})",
        f"model = {loader}.from_pretrained({place}, {options}{trust})",
        *encoding,
        f"output = model.generate(**inputs, max_new_tokens={MAX_TOKENS}, do_sample=False)",
        'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
    ]
    return "\n".join(lines) + "\n"
