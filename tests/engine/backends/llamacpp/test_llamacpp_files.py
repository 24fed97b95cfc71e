"""GGUF files as models: where they come from, their tokenizers, and damage."""

import hashlib
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, normalizers, pre_tokenizers

from tests.support import gguf, run_command, tiny
from tests.support.hub import Hub
from tokenpace import InputError, Request, Settings, TokenpaceError
from tokenpace.engine.backends.llamacpp import precisions, sources
from tokenpace.engine.backends.llamacpp.header import read_header
from tokenpace.engine.backends.llamacpp.tokenizer import GgufTokenizer
from tokenpace.engine.text.detokenizer import Detokenizer
from tokenpace.engine.text.tokenizer import load_tokenizer

PROMPT = "The quick brown fox, 今天下雨"
TEXTS = [*tiny.CORPUS[:4], "In 2026, 1234567 isn't  prime.\n\n\tdef f(x):\n    return x", "<s>a</s>", "\x00é"]


def reply(engine, target, prompt=PROMPT, **settings):
    settings = Settings(**{"max_tokens": 12, "temperature": 0, **settings})
    run = engine.generate(
        Request(target=str(target), messages=[{"role": "user", "content": prompt}], settings=settings)
    )
    assert not run.error
    return run


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("Qwen3-4B-Q4_K_M.gguf", "q4_k_m"),
        ("model.IQ4_NL.gguf", "iq4_nl"),
        ("Q8_0/big-Q8_0-00001-of-00002.gguf", "q8_0"),
        ("gemma-3-4b-it-UD-Q4_K_XL.gguf", "q4_k_xl"),
        ("m-bf16-q6_k.gguf", "q6_k"),
        ("qwen2.5-0.5b-instruct-fp16.gguf", "f16"),
        ("m-BF16.gguf", "bf16"),
        ("gpt-oss-MXFP4_MOE.gguf", "mxfp4"),
        ("old-Q4_0_4_8.gguf", None),
        ("model.gguf", None),
    ],
)
def test_a_precision_is_read_from_a_name(name, precision):
    assert precisions.in_file_name(name) == precision


def test_a_repository_offers_only_whole_language_models():
    files = ["mmproj-F16.gguf", "m-Q8_0-00001-of-00002.gguf", "m-Q4_0.gguf", "m-Q4_0-00001-of-00001.gguf", "README.md"]
    assert sources.exports_by_name(files) == {"q4_0": "m-Q4_0.gguf"}


@pytest.mark.slow
def test_a_file_needs_nothing_beside_it(file, original, engine):
    run, reference = reply(engine, file), reply(engine, f"{original}@cpu/fp32")
    assert run.target == f"{file}@llamacpp/f16"
    assert run.prompt_token_ids == reference.prompt_token_ids
    assert (run.token_ids[:4], run.text[:3]) == (reference.token_ids[:4], reference.text[:3])
    check = engine.models.check(str(file))
    assert (check.has_chat_template, check.context_length) == (True, 16384)
    assert check.parameters == engine.models.check(str(original)).parameters


@pytest.mark.slow
def test_a_schema_speculation_batching_and_the_prefix_cache_work_on_a_file(file, engine):
    schema = {
        "type": "object",
        "properties": {"é": {"enum": ["今天", 7]}},
        "required": ["é"],
        "additionalProperties": False,
    }
    assert json.loads(reply(engine, file, json_schema=schema, max_tokens=60).text)["é"] in ("今天", 7)
    plain = reply(engine, file, speculate=False).token_ids[:4]
    with ThreadPoolExecutor(3) as pool:
        assert [run.token_ids[:4] for run in pool.map(lambda _: reply(engine, file), range(3))] == [plain] * 3
    request = Request(target=str(file), prompt=PROMPT * 3, reuse_key="chat", settings=Settings(max_tokens=3))
    assert [engine.generate(request).cached_tokens > 0 for _ in range(2)] == [False, True]


@pytest.mark.slow
def test_a_quantised_file_can_be_a_draft(file, original, engine, tmp_path):
    small = gguf.write(original, tmp_path / "small.gguf", file_type=7)
    run = reply(engine, file, draft=str(small), speculate=True, max_tokens=24, ignore_eos=True)
    assert run.speculation.accepted > 0
    assert run.token_ids[:4] == reply(engine, file, speculate=False, ignore_eos=True).token_ids[:4]


@pytest.mark.slow
def test_end_tokens_and_sampling_come_from_the_file(file, engine, tmp_path):
    third = reply(engine, file).token_ids[2]
    changes = {"tokenizer.ggml.eot_token_id": third, "general.sampling.temp": 0.5, "general.sampling.top_k": 1}
    changed = gguf.rewrite(file, tmp_path / "changed.gguf", changes)
    run = reply(engine, changed, temperature=None)
    assert (run.finish_reason, run.settings.temperature, run.settings.top_k) == ("eos", 0.5, 1)
    assert len(run.token_ids) <= 3


@pytest.mark.slow
def test_a_split_model_opens_by_any_part_and_needs_them_all(file, engine, tmp_path):
    gguf.rewrite(file, tmp_path / "big.gguf", tensors_per_part=8)
    first, second, third = sorted(tmp_path.glob("big-*.gguf"))
    run = reply(engine, second)
    assert (run.target, run.token_ids) == (f"{first}@llamacpp/f16", reply(engine, file).token_ids)
    third.unlink()
    with pytest.raises(InputError, match=rf"{third.name}.*Put all 3 parts in one folder"):
        reply(engine, first)


@pytest.mark.slow
def test_ollamas_and_lm_studios_models_are_found_and_only_read(file, engine, tmp_path, monkeypatch):
    user = tmp_path / "user"
    monkeypatch.setattr("pathlib.Path.home", lambda: user)
    monkeypatch.setenv("OLLAMA_MODELS", str(user / "ollama"))
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
    stored = {
        f"ollama/blobs/sha256-{digest}": file.read_bytes(),
        "ollama/manifests/registry.ollama.ai/library/tiny/latest": json.dumps({"layers": [layer]}).encode(),
        "ollama/manifests/registry.ollama.ai/library/cloud/latest": b'{"layers": []}',
        "ollama/manifests/registry.ollama.ai/someone/garbled/1b": b"{",
        ".lmstudio/models/maker/tiny-GGUF/tiny-F16.gguf": file.read_bytes(),
        ".lmstudio/models/maker/tiny-GGUF/mmproj-F16.gguf": b"",
    }
    for name, content in stored.items():
        (user / name).parent.mkdir(parents=True, exist_ok=True)
        (user / name).write_bytes(content)
    assert engine.models.elsewhere() == ["ollama:tiny:latest", "lmstudio:maker/tiny-GGUF"]
    run = reply(engine, "ollama:tiny")
    assert (run.target, run.token_ids) == ("ollama:tiny:latest@llamacpp/f16", reply(engine, file).token_ids)
    assert engine.models.check("lmstudio:maker/tiny-GGUF").choose().target.precision == "f16"
    with pytest.raises(InputError, match=r"Ollama has not stored ollama:other:latest.*It has ollama:tiny:latest"):
        reply(engine, "ollama:other")
    with pytest.raises(InputError, match="needs no export"):
        list(engine.models.export("ollama:tiny@llamacpp", tmp_path / "copy"))
    assert engine.models.stored() == []
    assert {p.relative_to(user).as_posix(): p.read_bytes() for p in user.rglob("*") if p.is_file()} == stored


@pytest.mark.slow
def test_a_folder_of_different_models_is_not_guessed_at(file, engine, tmp_path):
    for name in ("one.gguf", "two.gguf"):
        shutil.copy(file, tmp_path / name)
    with pytest.raises(InputError, match=r"several models\. Name one file"):
        engine.models.check(str(tmp_path))
    with pytest.raises(InputError, match="There is no file"):
        engine.models.check("three.gguf")


DAMAGE = {
    "a web page": (lambda file, to: to.write_bytes(b"<html>"), "not a GGUF file"),
    "cut in its header": (lambda file, to: to.write_bytes(file.read_bytes()[:900]), "cut short"),
    "cut in its last tensor": (lambda file, to: to.write_bytes(file.read_bytes()[:-200]), "damaged"),
    "not numbers": (lambda file, to: to.write_bytes(file.read_bytes()[:-9000] + b"\xff" * 9000), "no numbers"),
    "llama.cpp aborts": (lambda file, to: gguf.rewrite(file, to, {"llama.block_count": 5000}), "damaged"),
    "an unknown design": (lambda file, to: gguf.rewrite(file, to, {"general.architecture": "new"}), "does not know"),
    "an adapter": (lambda file, to: gguf.rewrite(file, to, {"general.type": "adapter"}), "not a causal"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.slow
def test_a_damaged_file_is_an_error_and_the_loaded_model_works_on(file, engine, tmp_path, damage):
    before, (spoil, words) = reply(engine, file), DAMAGE[damage]
    spoil(file, tmp_path / "bad.gguf")
    with pytest.raises(TokenpaceError, match=rf"bad\.gguf.*{words}"):
        reply(engine, tmp_path / "bad.gguf")
    assert reply(engine, file).token_ids == before.token_ids


@pytest.mark.slow
def test_a_garbled_header_is_read_or_refused(file, tmp_path):
    content, chance, refused = file.read_bytes(), random.Random(0), 0
    for number in range(150):
        garbled = bytearray(content[:20_000])
        garbled[chance.randrange(9000)] = chance.choice([0, 255, chance.randrange(256)])
        with (path := tmp_path / f"{number}.gguf").open("wb") as out:
            out.write(garbled)
            out.truncate(len(content))
        try:
            assert read_header(path).parameters
            sources.find(str(path))
        except InputError:
            refused += 1
    assert 0 < refused < 150


def llama_2_tokenizer():
    """BPE with byte fallback."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    first = [*tiny.NAMED_TOKENS.values(), *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=320, special_tokens=first, show_progress=False)
    backend.train_from_iterator(tiny.CORPUS[:2], trainer)
    described = json.loads(backend.to_str())
    backend = tokenizers.Tokenizer.from_str(
        json.dumps(described | {"added_tokens": described["added_tokens"][:3], "pre_tokenizer": None})
    )
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return backend


@pytest.mark.parametrize("make", [tiny.byte_level_bpe, llama_2_tokenizer])
@pytest.mark.slow
def test_a_files_ids_are_those_of_the_models_own_tokenizer(installed, tmp_path, make):
    folder = gguf.save_model(tmp_path / "model", vocab_size=352)
    make().save(str(folder / "tokenizer.json"))
    own, ours = load_tokenizer(folder), GgufTokenizer(gguf.write(folder, tmp_path / "model.gguf"))
    assert (ours.vocabulary(), ours.special_ids) == (own.vocabulary(), own.special_ids)
    for text in TEXTS:
        assert ours.encode(text, add_special_tokens=True) == own.encode(text, add_special_tokens=True)
    long = "x" * 9000 + " " * 9000 + "y"
    assert ours.decode(ours.encode(long, add_special_tokens=False)) == long

    @given(st.text(st.characters(codec="utf-8", exclude_characters="▁<"), max_size=30))
    def text_comes_back(text):
        ids, detokenizer = ours.encode(text, add_special_tokens=False), Detokenizer(ours, [])
        assert ours.decode(ids) == "".join(map(detokenizer.push, ids)) + detokenizer.flush() == text

    text_comes_back()


@pytest.mark.slow
def test_a_repository_gives_only_the_file_of_the_precision(file, tmp_path):
    hub, repository = Hub(), tmp_path / "repository"
    (repository / "F16").mkdir(parents=True)
    gguf.rewrite(file, repository / "F16" / "tiny-F16.gguf", tensors_per_part=12)
    for name in ("tiny-Q8_0.gguf", "mmproj-F16.gguf", "notes.txt"):
        (repository / name).write_bytes(b"not wanted")
    hub.models["org/tiny-GGUF"] = repository
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": str(tmp_path / "hf/hub")}
    command = ("generate", "Hi", "-m", "org/tiny-GGUF@llamacpp/f16", "--max-tokens", "3", "--json")
    try:
        online = run_command(*command, env=env | {"HF_TOKEN": ""})
    finally:
        hub.stop()
    assert online.returncode == 0, online.stderr
    fetched = {path.rpartition("/")[2] for path in hub.requests if "/resolve/" in path}
    assert fetched == {"tiny-F16-00001-of-00002.gguf", "tiny-F16-00002-of-00002.gguf"}
    offline = run_command(*command, env=env)
    assert json.loads(offline.stdout)["token_ids"] == json.loads(online.stdout)["token_ids"]
