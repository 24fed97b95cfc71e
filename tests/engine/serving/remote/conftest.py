import pytest

from tests.engine.serving.remote.mock import Mock
from tokenpace import Engine


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("tokenpace.engine.serving.remote.client.BACK_OFF_S", (0,) * 4)


@pytest.fixture
def mock():
    with Mock() as mock:
        yield mock


@pytest.fixture
def engine(home, mock):
    with Engine(endpoints={"box": mock.url}) as engine:
        yield engine
