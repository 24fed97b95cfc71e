import json

import pytest

from tests.support import tiny
from tokenpace import InputError, Request, Settings

pytestmark = pytest.mark.slow
PROMPT = "Once upon a time"


@pytest.fixture
def tuned(llama, tmp_path):
    """The adapter's folder, and what peft itself writes with it."""
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(llama), config).eval()
    model.save_pretrained(tmp_path / "tuned")
    ids = torch.tensor([tiny.byte_level_bpe().encode(PROMPT).ids])
    return tmp_path / "tuned", model.generate(input_ids=ids, do_sample=False, max_new_tokens=8)[0, -8:].tolist()


def reply(engine, target):
    settings = Settings(temperature=0, max_tokens=8)
    return engine.generate(Request(target=target, prompt=PROMPT, raw=True, settings=settings)).token_ids


def test_an_adapter_names_a_base_in_a_folder_and_changes_its_replies(engine, llama, tuned):
    folder, expected = tuned
    assert engine.models.check(str(folder)).base == str(llama)
    assert reply(engine, f"{llama}@cpu") != expected


@pytest.mark.parametrize(
    ("change", "message"),
    [({"peft_type": "PREFIX_TUNING"}, "merges only LoRA"), ({"base_model_name_or_path": "/gone"}, "was not found")],
)
def test_one_that_cannot_be_merged_is_refused(engine, tuned, change, message):
    (tuned[0] / "README.md").unlink()  # the card names the base too
    config = tuned[0] / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=message):
        engine.models.check(str(tuned[0]))


def test_an_adapter_is_merged_into_the_revision_that_it_was_trained_on_or_refused(hub, engine, llama, tuned, tmp_path):
    (folder, expected), commit = tuned, "b" * 40
    hub.models["org/base"], hub.older["org/base", commit] = tiny.save_model(tmp_path / "newer", seed=1), llama
    config = folder / "adapter_config.json"
    saved = json.loads(config.read_text()) | {"base_model_name_or_path": "org/base"}
    config.write_text(json.dumps(saved | {"revision": "c" * 40}))
    with pytest.raises(InputError, match="trained on revision ccc"):
        engine.models.check(str(folder))
    config.write_text(json.dumps(saved | {"revision": commit}))
    assert reply(engine, f"{folder}@cpu") == reply(engine, f"{folder}@openvino/fp32") == expected
    assert engine.models.check("org/base").revision == hub.revision, "its bare name still means the newest"
