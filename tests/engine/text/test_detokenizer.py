import os

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests.support import GPT2, tiny
from tokenpace.engine.text.detokenizer import Detokenizer
from tokenpace.engine.text.tokenizer import PythonTokenizer

BUILDERS = {
    "byte-level BPE": tiny.byte_level_bpe,
    "gpt2": lambda: transformers.AutoTokenizer.from_pretrained(GPT2).backend_tokenizer,
    "SentencePiece": lambda: transformers.AutoTokenizer.from_pretrained("google/flan-t5-small").backend_tokenizer,
    "byte fallback": tiny.sentencepiece_with_byte_fallback,
}
AWKWARD = [
    " ",
    "  ",
    "\n",
    "今天下雨",
    "👩🏽‍🚀🌧️",
    "a != b , isn 't",
    "Hello",
    " world",
    "\ufffd",
    "é",
    "Donaudampfschiff",
]
texts = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=3), max_size=6).map("".join)


DOWNLOADED = ("gpt2", "SentencePiece")
TOKENIZERS = [pytest.param(name, marks=[pytest.mark.slow] * (name in DOWNLOADED)) for name in BUILDERS]


@pytest.fixture(scope="module", params=TOKENIZERS)
def backend(request):
    return BUILDERS[request.param]()


def deltas(tokenizer, prompt, reply):
    detokenizer = Detokenizer(tokenizer, prompt)
    return [*map(detokenizer.push, reply), detokenizer.flush()]


def minus_prompt(backend, prompt, reply):
    return backend.decode(prompt + reply)[len(backend.decode(prompt)) :]


@given(prompt=texts, reply=texts, padding=st.integers(0, 3))
def test_deltas_join_to_the_full_decode(backend, prompt, reply, padding):
    tokenizer = tiny.wrap(backend)
    prompt_ids = [min(tokenizer.special_ids)] * padding + backend.encode(prompt).ids
    reply_ids = backend.encode(reply, add_special_tokens=False).ids
    assert "".join(deltas(tokenizer, prompt_ids, reply_ids)) == minus_prompt(backend, prompt_ids, reply_ids)


@given(prompt=texts, data=st.data())
def test_any_token_sequence(backend, prompt, data):
    size = backend.get_vocab_size()
    reply = data.draw(st.lists(st.integers(0, 330) | st.integers(0, size + 2), max_size=12))
    tokenizer, prompt_ids = tiny.wrap(backend), backend.encode(prompt).ids
    ours, full = "".join(deltas(tokenizer, prompt_ids, reply)), backend.decode(prompt_ids + reply)
    if "ByteFallback" in tokenizer.decoder_steps and "\ufffd" in full:
        # One bad byte makes the library blank its whole run of bytes, characters already sent included.
        spellings = [backend.id_to_token(i) for i in prompt_ids + reply if 2 < i < size]
        raw = b"".join(bytes([int(s[3:5], 16)]) if s[:3] == "<0x" else s.replace("▁", " ").encode() for s in spellings)
        full = raw.decode(errors="replace").removeprefix(" ")
    assert backend.decode(prompt_ids) + ours == full


@pytest.mark.slow
@given(text=texts)
def test_each_character_goes_out_as_soon_as_it_is_whole(backend, text):
    ids = backend.encode(text.replace("\ufffd", ""), add_special_tokens=False).ids
    sent, full = deltas(tiny.wrap(backend), [], ids), backend.decode(ids)
    for count in range(1, len(ids) + 1):
        whole = max(len(os.path.commonprefix([backend.decode(ids[:n]), full])) for n in range(count + 1))  # noqa: RUF071
        assert "".join(sent[:count]) == full[:whole]


def test_a_first_token_keeps_its_space():
    backend = tiny.sentencepiece_with_byte_fallback()
    reply = backend.encode("world", add_special_tokens=False).ids
    assert "".join(deltas(tiny.wrap(backend), [*backend.encode("Hello").ids, tiny.EOS], reply)) == " world"


def test_a_character_cut_short_spoils_no_other():
    backend = tiny.sentencepiece_with_byte_fallback()
    reply = [backend.token_to_id(f"<0x{byte:02X}>") for byte in "今天".encode()[:-1]]
    assert deltas(tiny.wrap(backend), backend.encode("a").ids, reply) == ["", "", "今", "", "", "\ufffd"]


@pytest.mark.parametrize("text", ["word ", "今", "\ufffd", " "])
def test_the_work_per_token_does_not_grow(backend, text):
    tokenizer, lengths = tiny.wrap(backend), [0]
    tokenizer.decode = lambda ids: lengths.append(len(ids)) or backend.decode(ids)
    deltas(tokenizer, backend.encode("a " * 500).ids, backend.encode(text * 1000).ids)
    assert max(lengths) <= 2


@pytest.mark.slow
@given(text=texts)
def test_a_tokenizer_written_in_python(text):
    inner = transformers.ByT5Tokenizer(extra_ids=0)
    tokenizer = PythonTokenizer(inner, {}, None)
    assert "".join(deltas(tokenizer, tokenizer.encode("Hi", False), tokenizer.encode(text, False))) == text
