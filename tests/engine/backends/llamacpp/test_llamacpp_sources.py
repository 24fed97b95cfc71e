"""What is read from names and headers alone, so without llama.cpp."""

import json
import struct

import pytest

from tokenpace import InputError
from tokenpace.engine.backends.llamacpp.sources import exports_by_name

EPSILON = "gemma3.attention.layer_norm_rms_epsilon"


def header(architecture, tensors, keys=()):
    def text(value):
        return struct.pack("<Q", len(value)) + value.encode()

    values = {"general.architecture": architecture} | dict.fromkeys(keys, "1")
    names = ["token_embd.weight", *tensors]
    data = b"GGUF" + struct.pack("<IQQ", 3, len(names), len(values))
    data += b"".join(text(key) + struct.pack("<I", 8) + text(value) for key, value in values.items())
    return data + b"".join(text(name) + struct.pack("<IQIQ", 1, 32, 1, 0) for name in names)


def store_in_ollama(store, name, data):
    digest = f"{len(list(store.glob('blobs/*'))):064}"
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
    manifest = f"manifests/registry.ollama.ai/library/{name}/latest"
    for path, content in ((f"blobs/sha256-{digest}", data), (manifest, json.dumps({"layers": [layer]}).encode())):
        (store / path).parent.mkdir(parents=True, exist_ok=True)
        (store / path).write_bytes(content)


def test_files_that_only_ollama_reads_are_not_listed_and_point_to_ollama(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(store := tmp_path / "ollama"))
    monkeypatch.setattr("pathlib.Path.home", lambda: tmp_path)
    own = {
        "gemma3": header("gemma3", []),
        "gemma4": header("gemma4", ["v.blk.0.attn_q.weight"]),
        "gpt-oss": header("gptoss", []),
        "qwen3.5": header("qwen35", ["blk.0.ssm_dt"]),
        "lfm2": header("lfm2", ["output_norm.weight"]),
    }
    upstream = {
        "plain-gemma": header("gemma3", ["output_norm.weight"], [EPSILON]),
        "plain-lfm": header("lfm2", ["token_embd_norm.weight"]),
        "plain-qwen": header("qwen35", ["blk.0.ssm_dt.bias"]),
    }
    for name, data in (own | upstream).items():
        store_in_ollama(store, name, data)
    assert engine.models.elsewhere() == [f"ollama:{name}:latest" for name in upstream]
    for name in own:
        with pytest.raises(InputError, match=f"choose {name}:latest@ollama") as refusal:
            engine.models.check(f"ollama:{name}")
        assert refusal.value.code == "ollama_only"


def test_a_precision_s_short_name_is_recognised_and_its_full_name_wins():
    files = ["m-Q4_K.gguf", "m.Q5_K.gguf", "m.Q5_K_M.gguf", "m-Q3_K_XXL.gguf"]
    assert exports_by_name(files) == {"q4_k_m": "m-Q4_K.gguf", "q5_k_m": "m.Q5_K_M.gguf"}
