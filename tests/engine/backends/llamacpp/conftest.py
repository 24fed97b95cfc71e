import pytest

from tests.support import gguf


@pytest.fixture
def installed(monkeypatch):
    gguf.use_installed_part(monkeypatch)


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    return gguf.save_model(tmp_path_factory.mktemp("models") / "original", max_position_embeddings=16384)


@pytest.fixture(scope="session")
def written(original, tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        gguf.use_installed_part(monkeypatch)
        return gguf.write(original, tmp_path_factory.mktemp("gguf") / "tiny.gguf")


@pytest.fixture
def file(written, installed):
    """The original in f16."""
    return written
