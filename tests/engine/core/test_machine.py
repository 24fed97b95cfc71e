import pytest

from tokenpace.engine.core.machine import describe_machine


@pytest.mark.parametrize("variable", ["SPACE_ID", "TOKENPACE_MACHINE"])
def test_a_named_machine_stays_the_same_in_a_new_container(variable, monkeypatch):
    def identity(host):
        monkeypatch.setattr("platform.node", lambda: host)
        return describe_machine()["id"]

    assert identity("first") != identity("second")
    monkeypatch.setenv(variable, "me/demo")
    assert identity("first") == identity("second")
