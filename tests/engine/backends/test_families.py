"""Each current family gives transformers' tokens, wherever the table in docs/models.md says that it runs."""

import re

import pytest

from tests.support import ROOT, tiny
from tests.support.families import FAMILIES, save_family
from tokenpace import Request, Settings

pytestmark = pytest.mark.slow

PROMPT = "The quick brown fox jumps over the lazy dog. Once upon a time, x =   5 " * 8
PAGED = {"yes": True, "not paged": False}


def documented():
    rows = re.findall(
        r"^\| (.+?) \| (yes|not paged) \| (yes|not paged) \|", (ROOT / "docs/models.md").read_text(), re.M
    )
    return {name: {"cpu": PAGED[pytorch], "openvino": PAGED[openvino]} for name, pytorch, openvino in rows}


def test_the_table_lists_these_families():
    assert list(documented()) == list(FAMILIES)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_gives_the_tokens_of_transformers(engine, tmp_path, name):
    folder = save_family(tmp_path / "model", FAMILIES[name])
    expected = tiny.reference_ids(folder, PROMPT, 12, chat=True)
    assert expected[0] > 256  # read in chunks
    paged = {}
    for device in ("cpu", "openvino"):
        settings = Settings(temperature=0, max_tokens=12)
        run = engine.generate(Request(target=f"{folder}@{device}/fp32", prompt=PROMPT, settings=settings))
        assert (device, run.error, (run.prompt_tokens, run.token_ids)) == (device, None, expected)
        paged[device] = run.runtime.details["paged"]
    assert paged == documented().get(name)
