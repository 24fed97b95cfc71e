import json

import pytest

from tests.support.runs import make_run, store
from tokenpace.engine.history.search import prompt_start, search_runs

pytestmark = pytest.mark.places("disk")
PROMPTS = [
    "<|im_start|>system\nBe brief<|im_end|>\n<|im_start|>user\nOld<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n",
    "<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|><|start_header_id|>assistant<|end_header_id|>",
    "<|start_of_role|>user<|end_of_role|>{}<|end_of_text|>\n",
    "<bos><start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n",
    "<s>[INST] {} [/INST]",
    "<｜User｜>{}<｜Assistant｜>",
    "<s>system: Be brief\nuser: {}\nassistant:",
    "<s>{}",
]


@pytest.mark.parametrize("prompt", PROMPTS)
def test_a_prompt_starts_with_the_users_last_message(prompt):
    assert prompt_start(make_run(prompt=prompt.format("Is List<int>\nfine?"))) == "Is List<int> fine?"


def test_a_remote_prompt_is_unwrapped_and_a_file_goes_by_its_name():
    turns = [{"role": "user", "content": '<file name="a.txt">\nuser: no\n</file>\n\nWhy?'}]
    assert prompt_start(make_run(prompt=json.dumps(turns), remote=True)) == "[a.txt] Why?"


def test_a_search_needs_every_word_in_any_case_however_long_the_prompt(engine):
    wanted, _ = store(engine.history, [make_run(prompt="a" * 3000 + " Köln", text="Rain"), make_run(1, prompt="Köln")])
    assert list(search_runs(engine.history.find, engine.history.ids(), "rain KÖLN")) == [(1, wanted)]
