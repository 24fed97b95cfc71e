"""Small tokenizers and randomly initialised models, built on the spot."""

import io

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from tokenpace.engine.text.tokenizer import FastTokenizer

CORPUS = [
    "The quick brown fox jumps over the lazy dog , isn 't it ? a != b",
    "Hello world. Once upon a time there was a lighthouse </end> and the end",
    "今天下雨 今天 下雨了 天天",
    "👩🏽‍🚀🌧️ 👩 🌧️ naïve café",
] * 20
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
NAMED_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
BOS, EOS = 1, 2


def _adds_bos(backend):
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return backend


def byte_level_bpe():
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=list(NAMED_TOKENS.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(CORPUS, trainer)
    return _adds_bos(backend)


def sentencepiece_with_byte_fallback():
    """Llama 2's pipeline, over a vocabulary that SentencePiece trains on Latin text alone."""
    import sentencepiece

    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(line for line in CORPUS if line.isascii()),
        model_writer=proto,
        vocab_size=320,
        hard_vocab_limit=False,
        byte_fallback=True,
        minloglevel=2,
    )
    trained = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    pieces = [(trained.id_to_piece(i), trained.get_score(i)) for i in range(trained.vocab_size())]
    backend = tokenizers.Tokenizer(models.Unigram(pieces, unk_id=0, byte_fallback=True))
    backend.add_special_tokens(list(NAMED_TOKENS.values()))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return _adds_bos(backend)


def wrap(backend, template=None):
    return FastTokenizer(backend, NAMED_TOKENS, template)


def save_model(folder, kind="llama", template=CHAT_TEMPLATE, seed=0, backend=None, around=None, **overrides):
    """With `around`, the options are those of the `text_config` within it."""
    import torch
    import transformers

    backend = backend or byte_level_bpe()
    options = {
        "vocab_size": backend.get_vocab_size(),
        "hidden_size": 96,  # 128 and 64 do not divide it
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 24,
        "max_position_embeddings": 1024,
        "initializer_range": 0.2,  # large enough for the output to depend on the whole prompt
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": 0,
    }
    torch.manual_seed(seed)
    options |= overrides
    config = transformers.AutoConfig.for_model(kind, **{"text_config": options, **around} if around else options)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **NAMED_TOKENS)
    tokenizer.save_pretrained(folder)
    return folder


def reference_ids(model_name, prompt, new_tokens, chat=False):
    """The prompt's length and the greedy reply, from transformers alone."""
    import torch
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model_name)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    if chat:
        turns = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    else:
        ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
    output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=new_tokens)
    reply = output[0, ids.shape[1] :].tolist()
    return ids.shape[1], reply[:-1] if reply[-1] == model.generation_config.eos_token_id else reply
