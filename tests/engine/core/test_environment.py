import re

import pytest

from tests.support import ROOT
from tokenpace import Engine, InputError
from tokenpace.engine.core.environment import PREFIX, Environment, environment


def test_variables_are_read_as_people_set_them(monkeypatch):
    given = {"COMPILE": "0", "MACHINE": " desk\n", "LIMIT_REPLY_TOKENS": "9", "BUCKET": "", "CONFIG": "~/a.toml"}
    for name, text in given.items():
        monkeypatch.setenv(PREFIX + name, text)
    found = environment()
    assert (found.compile, found.machine, found.limit, found.bucket) == (False, "desk", {"reply_tokens": "9"}, None)
    assert found.config.is_absolute()


@pytest.mark.parametrize("name", ["CONVERT_TIMEOUT", "GPU_SECONDS", "COMPILE", "LOG"])
def test_a_bad_value_is_refused_by_name(monkeypatch, name):
    monkeypatch.setenv(PREFIX + name, "soon")
    with pytest.raises(InputError, match=f"{PREFIX}{name} should be .*'soon'"):
        Engine()


def test_every_variable_is_documented():
    docs = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    own = [name for name, field in Environment.model_fields.items() if field.validation_alias is None]
    assert [name for name in own if not re.search(PREFIX + name.upper(), docs)] == []
