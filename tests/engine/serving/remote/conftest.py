import pytest

from tests.engine.serving.remote.mock import Mock
from tokenpace import Engine


@pytest.fixture
def mock():
    with Mock() as mock:
        yield mock


@pytest.fixture
def engine(home, mock):
    with Engine(endpoints={"box": mock.url}) as engine:
        yield engine
