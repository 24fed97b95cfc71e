"""Randomly initialised vision models, each with its family's picture tokens, image processor and kind of template."""

import numpy as np
import PIL.Image

from tests.support import tiny

_IDEFICS_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_IDEFICS_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_ENCODER = {"hidden_size": 32, "intermediate_size": 64, "initializer_range": 0.2}
_VIT = {**_ENCODER, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}


def _template(picture):
    """As SmolVLM2's does, it reads a message only as a list of parts."""
    return (
        "{{ bos_token }}{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
        f"{{% if part.type == 'image' %}}{picture}{{% elif part.type == 'text' %}}{{{{ part.text }}}}{{% endif %}}"
        "{% endfor %}\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )


def _tokenizer(tokens, **named):
    import transformers

    backend = tiny.byte_level_bpe()
    backend.add_special_tokens(list(tokens))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **tiny.NAMED_TOKENS, **named)


def _idefics3(transformers, kind):
    tokenizer = _tokenizer(_IDEFICS_TOKENS)
    pixels = transformers.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    config = {
        "text_config": {"model_type": "llama"},
        "vision_config": {**_VIT, "image_size": 32},
        "scale_factor": 2,
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "pad_token_id": 0,
    }
    return config, transformers.Idefics3Processor(pixels, tokenizer, 4, chat_template=_template("<image>"))


def _gemma3(transformers, kind):
    tokenizer = _tokenizer(_GEMMA_TOKENS.values(), extra_special_tokens=_GEMMA_TOKENS)
    pixels = transformers.Gemma3ImageProcessor(size={"height": 64, "width": 64})
    config = {
        "text_config": {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": {**_VIT, "image_size": 64},
        "mm_tokens_per_image": 16,
        "initializer_range": 0.2,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in _GEMMA_TOKENS.items()},
    }
    return config, transformers.Gemma3Processor(pixels, tokenizer, _template("<start_of_image>"), 16)


def _mistral3(transformers, kind):
    tokenizer = _tokenizer(["[IMG]", "[IMG_BREAK]", "[IMG_END]"])
    pixels = transformers.PixtralImageProcessor(size={"longest_edge": 64}, patch_size={"height": 8, "width": 8})
    config = {
        "text_config": {"model_type": "mistral", "sliding_window": None},
        "vision_config": {**_VIT, "model_type": "pixtral", "image_size": 64, "head_dim": 16},
        "image_token_index": tokenizer.convert_tokens_to_ids("[IMG]"),
    }
    return config, transformers.PixtralProcessor(pixels, tokenizer, 8, 2, _template("[IMG]"))


def _qwen(transformers, kind):
    tokenizer = _tokenizer(_QWEN_TOKENS)
    pixels = transformers.Qwen2VLImageProcessor(size={"shortest_edge": 32**2, "longest_edge": 96**2}, patch_size=8)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 4, 4], "mrope_interleaved": True}
    text = {"rope_parameters": rope}
    vision = {**_ENCODER, "depth": 2, "num_heads": 2, "patch_size": 8, "out_hidden_size": 96}
    vision["num_position_embeddings"] = 25
    if kind == "qwen3_vl":
        vision["deepstack_visual_indexes"] = [0]
    else:
        rope |= {"mrope_section": [2, 2, 2], "partial_rotary_factor": 0.5}
        text["layer_types"] = ["linear_attention", "full_attention"]
        text |= {f"linear_{name}_head_dim": 16 for name in ("key", "value")}
        text |= {f"linear_num_{name}_heads": 2 for name in ("key", "value")}
    names = ("vision_start", "vision_end", "image", "video")
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(t) for name, t in zip(names, _QWEN_TOKENS, strict=True)}
    template = _template("<|vision_start|><|image_pad|><|vision_end|>")
    processor = transformers.Qwen3VLProcessor(pixels, tokenizer, transformers.Qwen3VLVideoProcessor(), template)
    return {"text_config": text, "vision_config": vision, **ids}, processor


KINDS = {"idefics3": _idefics3, "gemma3": _gemma3, "mistral3": _mistral3, "qwen3_vl": _qwen, "qwen3_5": _qwen}


def save_vision_model(folder, kind="idefics3", seed=0, **text_overrides):
    import torch
    import transformers

    options, processor = KINDS[kind](transformers, kind)
    options["text_config"] = {
        "vocab_size": len(processor.tokenizer),
        "hidden_size": 96,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 24,
        "max_position_embeddings": 1024,
        "initializer_range": 0.2,
        "bos_token_id": tiny.BOS,
        "eos_token_id": tiny.EOS,
        "pad_token_id": 0,
        **options["text_config"],
        **text_overrides,
    }
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, tie_word_embeddings=False, **options)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weights in model.named_parameters():
        if "projector" in name or "connector" in name:  # some start at zero, and would hide the picture
            torch.nn.init.normal_(weights, std=0.5)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def noise(seed=0, size=(80, 48)):
    """A picture of random blocks."""
    blocks = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return PIL.Image.fromarray(blocks).resize(size, PIL.Image.Resampling.NEAREST)


def reference(model_name, messages, new_tokens):
    """The prompt's ids and the greedy reply to Tokenpace's messages, from transformers alone."""
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(model_name)
    model = transformers.AutoModelForImageTextToText.from_pretrained(model_name, dtype=torch.float32)
    turns = [
        {"role": m.role, "content": [*[{"type": "image"}] * len(m.images), {"type": "text", "text": m.content}]}
        for m in messages
    ]
    pictures = [image.pil() for message in messages for image in message.images]
    text = processor.apply_chat_template(turns, add_generation_prompt=True)
    inputs = processor(text=text, images=pictures or None, add_special_tokens=False, return_tensors="pt")
    prompt = inputs["input_ids"][0].tolist()
    reply = model.generate(**inputs, do_sample=False, max_new_tokens=new_tokens)[0, len(prompt) :].tolist()
    return prompt, reply[:-1] if reply[-1] == model.generation_config.eos_token_id else reply
