import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import run_with_optimum, tiny
from tokenpace import Engine, InputError, ModelError, Request, Settings

pytestmark = pytest.mark.slow

SHORT = Settings(temperature=0, max_tokens=8)


@pytest.fixture
def copy(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "my model")


def reply(engine, target, **fields):
    """Reuses no prefix: below fp32, a prompt that is read in other pieces rounds differently."""
    return engine.generate(Request(target=str(target), prompt="Hello", settings=SHORT, reuse_key=None, **fields))


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


class RunsCode:
    def __reduce__(self):
        return open, ("ran", "w")


def test_bin_files_load_as_weights_only(engine, llama, copy, tmp_path):
    weights = load_file(copy / "model.safetensors")
    torch.save(weights, copy / "pytorch_model.bin")
    (copy / "model.safetensors").unlink()
    assert reply(engine, "./my model@cpu").token_ids == reply(engine, f"{llama}@cpu").token_ids
    torch.save({"weight": RunsCode()}, copy / "pytorch_model.bin")
    with pytest.raises(ModelError, match="could run code"):
        reply(engine, f"{copy}@cpu")
    assert not (tmp_path / "ran").exists()


def test_remote_code_needs_the_flag(engine, copy, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (copy / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\nopen('ran', 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    edit_config(copy, model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    with pytest.raises(InputError, match="trusting remote code"):
        reply(engine, f"{copy}@cpu")
    assert not (tmp_path / "ran").exists()
    with Engine(trust_remote_code=True) as trusting:
        assert reply(trusting, f"{copy}@cpu").completion_tokens == 8
    assert (tmp_path / "ran").exists()


def drop_a_weight(folder):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    del weights["model.norm.weight"]
    save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "There is no folder"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "config.json").write_text("{\n,"), "line 2"),
        (lambda folder: (folder / "model.safetensors").unlink(), "no weights"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "damaged"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "`tokenizer`"),
        (lambda folder: edit_config(folder, architectures=["BertForMaskedLM"]), "not a causal"),
        (lambda folder: edit_config(folder, is_encoder_decoder=True), "not a causal"),
        (lambda folder: edit_config(folder, num_hidden_layers=10**9), "too little memory"),
        (drop_a_weight, "model.norm.weight"),
    ],
)
def test_each_fault_has_its_message_and_the_loaded_model_keeps_working(engine, llama, copy, damage, message):
    before = reply(engine, f"{llama}@cpu")
    damage(copy)
    with pytest.raises((InputError, ModelError), match=message):
        reply(engine, f"{copy}@cpu")
    after = reply(engine, f"{llama}@cpu")
    assert (after.token_ids, after.cold) == (before.token_ids, False)


@pytest.fixture(scope="module")
def exports(tmp_path_factory, converted, llama):
    """A folder per precision, as Intel's examples leave them, with no tokenizer."""
    root = tmp_path_factory.mktemp("exports")
    for precision in ("fp16", "int8"):
        shutil.copytree(converted(precision), root / precision.upper())
    shutil.copytree(converted("int4"), root / "INT4")
    run_with_optimum(
        "from optimum.exporters.openvino import main_export; from optimum.intel import OVConfig\n"
        f"main_export({str(llama)!r}, {str(root / 'FP32_stateless')!r}, task='text-generation-with-past', "
        "stateful=False, ov_config=OVConfig(dtype='fp32'))"
    )
    for file in [*root.glob("*/token*"), *root.glob("*/*.jinja")]:
        file.unlink()
    return root


def test_precision_folders_load_as_they_are(engine, shared_engine, exports, llama):
    for precision in ("fp16", "int8", "int4"):
        run = reply(engine, f"{exports}@openvino/{precision}", tokenizer=str(llama))
        assert run.runtime.weights == precision
        assert run.token_ids == reply(shared_engine, f"{llama}@openvino/{precision}").token_ids
    assert reply(engine, exports, tokenizer=str(llama)).target == f"{exports}@openvino/int8"
    assert reply(engine, exports / "INT4", tokenizer=str(llama)).target == f"{exports / 'INT4'}@openvino/int4"
    assert engine.models.stored() == []


def test_a_stateless_export_decodes_several_prompts_in_turns(engine, exports, llama):
    prompts = {"Hello": 3, "Once upon a time there was": 8, "a": 6}
    requests = [
        Request(
            target=f"{exports}@openvino/fp32",
            tokenizer=str(llama),
            prompt=prompt,
            raw=True,
            settings=SHORT.replace(max_tokens=n),
        )
        for prompt, n in prompts.items()
    ]
    runs = {event.index: event.run for event in engine.stream_batch(requests) if hasattr(event, "run")}
    assert [runs[i].token_ids for i in range(3)] == [tiny.reference_ids(llama, *case)[1] for case in prompts.items()]
    assert (runs[0].runtime.details["stateful"], runs[0].batch_size) == (False, 1)


def test_an_export_finds_its_base_models_tokenizer_or_says_how(engine, exports, llama, tmp_path):
    folder = shutil.copytree(exports / "INT8", tmp_path / "export")
    edit_config(folder, _name_or_path="")
    with pytest.raises(InputError, match="`tokenizer`"):
        reply(engine, folder)
    (folder / "README.md").write_text(f"---\nbase_model:\n- {llama}\n---\n")
    assert reply(engine, folder).prompt == "<s>user: Hello\nassistant:"
    (folder / "README.md").unlink()
    edit_config(folder, _name_or_path=str(llama))
    assert reply(engine, folder).prompt == "<s>user: Hello\nassistant:"


@pytest.mark.parametrize("placement", ["cpu", "openvino/fp16"])
def test_an_export_is_never_run_as_something_else(engine, exports, placement):
    with pytest.raises(InputError, match="in int8 only"):
        reply(engine, f"{exports / 'INT8'}@{placement}")


def test_an_export_whose_config_is_above_its_folder_is_paged(engine, exports, llama, tmp_path):
    folder = shutil.copytree(exports / "FP16", tmp_path / "export" / "FP16")
    (folder / "config.json").rename(folder.parent / "config.json")
    run = reply(engine, folder.parent, tokenizer=str(llama))
    assert (run.runtime.details["paged"], run.warnings) == (True, [])


def test_a_null_vision_config_is_a_text_model(engine, exports, llama, tmp_path):
    folder = shutil.copytree(exports / "FP16", tmp_path / "export")
    edit_config(folder, vision_config=None)
    assert reply(engine, folder, tokenizer=str(llama)).runtime.details["paged"]
