import pytest

from tests.support.timing import no_memory_child


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    no_memory_child(monkeypatch)
