"""A tiny model of each current family, with the tokenizer set-up and the template habits that set it apart."""

import json
from dataclasses import dataclass, field

from tests.support import tiny

_EACH = "{%% for m in messages %%}%s{%% endfor %%}"
CHATML = _EACH % "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n" + "<|im_start|>assistant\n"
OWN_SYSTEM = "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are a model.<|im_end|>\n{% endif %}"
SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
MODEL_ROLE = "{{ 'model' if m.role == 'assistant' else m.role }}"
ALTERNATE = (
    "{% if loop.previtem and loop.previtem.role == m.role %}{{ raise_exception('Roles must alternate') }}{% endif %}"
)
WINDOW = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
LINEAR = {f"linear_{name}_head_dim": 16 for name in ("key", "value")}
LINEAR |= {f"linear_num_{name}_heads": 2 for name in ("key", "value")}


@dataclass(frozen=True)
class Family:
    kind: str
    template: str
    config: dict = field(default_factory=dict)
    tokenizer_class: str = "PreTrainedTokenizerFast"
    sentencepiece: bool = False


FAMILIES = {
    "Qwen2.5": Family("qwen2", OWN_SYSTEM + CHATML, tokenizer_class="Qwen2Tokenizer"),
    "Qwen3": Family("qwen3", CHATML + SWITCH, tokenizer_class="Qwen2Tokenizer"),
    "Qwen3.5": Family(
        "qwen3_5_text",
        CHATML + "<think>\n",
        {"layer_types": ["linear_attention", "full_attention"], **LINEAR, "head_dim": 32},
        "Qwen2Tokenizer",
    ),
    "Gemma 3": Family(
        "gemma3_text",
        "{{ bos_token }}"
        + _EACH % f"{ALTERNATE}<start_of_turn>{MODEL_ROLE}\n{{{{ m.content | trim }}}}<end_of_turn>\n",
        WINDOW,
        "GemmaTokenizer",
        sentencepiece=True,
    ),
    "Gemma 4": Family(
        "gemma4",
        "{{ bos_token }}"
        + _EACH % f"<|turn>{MODEL_ROLE}\n{{{{ m.content if m.content is string else m.content[0].text }}}}<turn|>\n",
        {**WINDOW, "global_head_dim": 48, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 400},
        "GemmaTokenizer",
        sentencepiece=True,
    ),
    "Llama 3": Family(
        "llama",
        "{{ bos_token }}"
        + _EACH % "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content | trim }}<|eot_id|>",
        {
            "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
            | {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
        },
    ),
    "Mistral": Family(
        "mistral",
        "{{ bos_token }}" + _EACH % f"{ALTERNATE}[INST] {{{{ m.content }}}}[/INST]",
        {"sliding_window": 16},
        "LlamaTokenizer",
        sentencepiece=True,
    ),
    "Phi-4": Family(
        "phi3",
        _EACH % "<|{{ m.role }}|>{{ m.content }}<|end|>" + "<|assistant|>",
        {"partial_rotary_factor": 0.75},
        "GPT2Tokenizer",
    ),
    "gpt-oss": Family(
        "gpt_oss",
        _EACH % "<|start|>{{ m.role }}<|channel|>final<|message|>{{ m.content }}<|end|>" + "<|start|>assistant",
        {**WINDOW, "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "DeepSeek-R1 distils": Family(
        "llama",
        "{{ bos_token }}"
        + _EACH % "<｜{{ m.role }}｜>{{ m.content.split('</think>')[-1] }}"
        + "<｜Assistant｜><think>\n",
        tokenizer_class="LlamaTokenizerFast",
    ),
    "LFM2": Family("lfm2", "{{ bos_token }}" + CHATML, {"layer_types": ["conv", "full_attention"]}),
    "Granite 4": Family(
        "granitemoehybrid",
        _EACH % "<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}<|end_of_text|>\n",
        {"layer_types": ["attention"] * 2, "num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_heads": 4}
        | {"shared_intermediate_size": 192, "position_embedding_type": "rope"},
        "GPT2Tokenizer",
    ),
    "SmolLM3": Family("smollm3", "{{ strftime_now('%Y') }}" + CHATML + SWITCH, {"no_rope_layers": [1, 0]}),
}
_GEMMA4_VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
_GEMMA4_VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 64}


def save_family(folder, family):
    backend = tiny.sentencepiece_with_byte_fallback() if family.sentencepiece else tiny.byte_level_bpe()
    options = {"tie_word_embeddings": False, **family.config}
    if family.kind == "gemma4":  # it is published only with its encoders
        options = {"around": {"vision_config": _GEMMA4_VISION, "tie_word_embeddings": False}, **options}
    tiny.save_model(folder, family.kind, family.template, backend=backend, **options)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": family.tokenizer_class}))
    return folder
