"""The ids are those of the model's own tokenizer.json, on every device and from every conversion."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import GPT2, SMOL, run_with_optimum, tiny
from tokenpace import Cancelled, Engine, Request, Settings
from tokenpace.engine.backends.openvino.conversion import compress
from tokenpace.engine.backends.registry import provider_of
from tokenpace.engine.core.stream import Job
from tokenpace.engine.models.repair import with_likely_pipeline
from tokenpace.engine.models.store import Conversion
from tokenpace.engine.text.tokenizer import load_tokenizer, read_chat_template

pytestmark = pytest.mark.slow
TEXT = "x =   5, the lazy dog isn't 2024"
TEXTS = st.lists(st.sampled_from([" ", "  ", "\n", "5", "2024", "the", "'T", "é", "下", "=", "</s>"])).map("".join)


def own_ids(folder, text=TEXT):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def hub_folder(name):
    hf_hub_download(name, "config.json"), hf_hub_download(name, "tokenizer_config.json")
    return Path(hf_hub_download(name, "tokenizer.json")).parent


@cache
def _saved_by_the_exporter(original):
    folder = tempfile.mkdtemp()
    load = f"from transformers import AutoTokenizer as T; T.from_pretrained({str(original)!r})"
    run_with_optimum(f"{load}.save_pretrained({folder!r})")
    return folder


def save_as_the_exporter_did(original, folder):
    """With the release's transformers, which is still the exporter's."""
    shutil.copytree(_saved_by_the_exporter(original), folder, dirs_exist_ok=True)
    assert own_ids(folder) != own_ids(original)


@pytest.fixture(scope="module")
def misnamed(tmp_path_factory):
    """A byte-level tokenizer whose config names a SentencePiece class, as DeepSeek-R1-Distill-Llama's does."""
    folder = tiny.save_model(tmp_path_factory.mktemp("models") / "misnamed")
    edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    return folder


@pytest.fixture(scope="module")
def conversion(shared_engine, misnamed):
    list(shared_engine.models.convert(f"{misnamed}@openvino/fp16"))
    return shared_engine.models.stored(str(misnamed))[0].folder


def released_copy(conversion, misnamed, home):
    folder = shutil.copytree(conversion, home / "models" / conversion.name)
    save_as_the_exporter_did(misnamed, folder)
    return folder


def reply(engine, target):
    return engine.generate(
        Request(target=target, prompt=TEXT, raw=True, settings=Settings(temperature=0, max_tokens=8))
    )


@pytest.mark.parametrize("name", [SMOL, GPT2, None])
def test_any_text_gets_the_ids_of_the_file(name, misnamed):
    folder = hub_folder(name) if name else misnamed
    tokenizer, file = load_tokenizer(folder), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))

    @settings(max_examples=60)
    @given(TEXTS)
    def check(text):
        assert tokenizer.encode(text, True) == file.encode(text).ids
        assert tokenizer.decode(tokenizer.encode(text, False), with_special=True) == text

    check()
    assert tokenizer.named_id("eos_token") in tokenizer.special_ids


def test_what_only_the_config_knows_is_kept(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    added = {"321": {"content": "<tool>", "special": False}, "320": {"content": "<|end|>", "special": True}}
    templates = [{"name": "tools", "template": "B"}, {"name": "default", "template": "A"}]
    edit(folder / "tokenizer_config.json", added_tokens_decoder=added, chat_template=templates)
    tokenizer = load_tokenizer(folder)
    assert tokenizer.encode("<|end|><tool>", False) == [320, 321]
    assert (tokenizer.decode([320, 321]), tokenizer.chat_template) == ("<tool>", "A")


def test_a_configs_default_ids_make_no_word_special(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer_config.json"))
    edit(folder / "config.json", bos_token_id=tiny.byte_level_bpe().token_to_id("e"))
    assert load_tokenizer(folder).encode(TEXT, True) == own_ids(folder)


def test_every_device_feeds_the_same_ids(shared_engine, misnamed, conversion):
    from transformers import AutoTokenizer

    for device in ("cpu/fp32", "openvino/fp16"):
        run = reply(shared_engine, f"{misnamed}@{device}")
        assert (run.prompt_token_ids, run.warnings) == (own_ids(misnamed), [])
        assert "Ġ" not in run.text
    assert AutoTokenizer.from_pretrained(conversion).encode(TEXT) == own_ids(misnamed)


def test_a_released_conversion_is_repaired_without_converting(engine, misnamed, conversion):
    folder = released_copy(conversion, misnamed, engine.home)
    weights = (folder / "openvino_model.bin").stat().st_mtime_ns
    assert reply(engine, f"{misnamed}@openvino/fp16").prompt_token_ids == own_ids(misnamed)
    assert (own_ids(folder), read_chat_template(folder)) == (own_ids(misnamed), tiny.CHAT_TEMPLATE)
    assert (folder / "openvino_model.bin").stat().st_mtime_ns == weights


def test_a_supplied_or_exported_one_is_repaired_in_a_copy(misnamed, conversion, tmp_path, monkeypatch):
    folder = released_copy(conversion, misnamed, tmp_path / "supplied")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setenv("TOKENPACE_SUPPLIED", str(tmp_path / "supplied"))
    with Engine() as engine:
        for model in (misnamed, folder):
            assert reply(engine, f"{model}@openvino/fp16").prompt_token_ids == own_ids(misnamed)
        list(engine.models.export(f"{misnamed}@openvino/fp16", tmp_path / "out"))
    assert own_ids(tmp_path / "out") == own_ids(misnamed)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_without_the_download_it_is_rebuilt_with_a_warning_until_the_hub_answers(misnamed, conversion, home, hub):
    hub.models["org/tiny"] = misnamed

    def warnings():
        with Engine() as engine:
            run = reply(engine, "org/tiny@openvino/fp16")
        assert run.prompt_token_ids == own_ids(misnamed)
        return [notice.code for notice in run.warnings]

    with Engine() as engine:
        engine.models.check("org/tiny")
    folder = released_copy(conversion, misnamed, home)
    edit(folder / "tokenpace.json", model="org/tiny", revision=hub.revision)
    folder.rename(folder.with_name(Conversion("org/tiny", hub.revision, "fp16", {}).folder_name))
    with pytest.MonkeyPatch.context() as offline:
        offline.setenv("HF_HUB_OFFLINE", "1")
        assert warnings() == ["tokenizer_rebuilt"]
    assert warnings() == []
    assert not [path for path in hub.requests if "safetensors" in path]
    shutil.rmtree(os.environ["HF_HUB_CACHE"])
    hub.models.clear()
    assert warnings() == []


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_a_real_pipeline_is_rebuilt_from_its_vocabulary(name):
    own = json.loads((hub_folder(name) / "tokenizer.json").read_text(encoding="utf-8"))
    damaged = own | {"pre_tokenizer": {"type": "Metaspace"}, "decoder": None}
    original, rebuilt = (tokenizers.Tokenizer.from_str(json.dumps(one)) for one in (own, with_likely_pipeline(damaged)))

    @settings(max_examples=60)
    @given(TEXTS)
    def check(text):
        assert rebuilt.encode(text).ids == original.encode(text).ids
        assert rebuilt.decode(rebuilt.encode(text).ids) == text

    check()


def test_calibration_reads_its_texts_with_the_models_own(engine, misnamed, conversion, monkeypatch):
    released_copy(conversion, misnamed, engine.home)
    asked = {}

    def note(job, stage, function, arguments, *limits):
        asked.update(arguments, function=function)
        raise Cancelled

    monkeypatch.setattr("tokenpace.engine.models.conversion.run_in_child", note)
    with pytest.raises(Cancelled):
        list(engine.models.convert(f"{misnamed}@openvino/int4"))
    assert (asked["function"], asked["tokenizer"]) == (compress, str(misnamed))


def test_the_advisors_script_reads_it_too(engine, misnamed):
    ready = engine.router.local.placer.place(Job(), f"{misnamed}@cpu/fp32").ready
    script = provider_of("cpu").write_script(ready, None) + f"print(tokenizer.encode({TEXT!r}))"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert json.loads(printed.splitlines()[-1]) == own_ids(misnamed)
