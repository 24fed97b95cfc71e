import pytest

from tests.support.timing import steady_machine
from tokenpace import Engine


@pytest.fixture
def engine(script, monkeypatch):
    steady_machine(monkeypatch)
    with Engine(clock=lambda: script.now) as engine:
        yield engine
