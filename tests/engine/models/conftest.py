import pytest
from huggingface_hub import constants

from tests.support.hub import Hub


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A Hub on loopback, with an empty cache, for this process and its children."""
    hub, cache = Hub(), str(tmp_path / "hub-cache")
    for name, value in {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": cache, "HF_TOKEN": ""}.items():
        monkeypatch.setenv(name, value)
    # huggingface_hub reads the environment once, on import.
    files = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in {"ENDPOINT": hub.url, "HF_HUB_CACHE": cache, "HUGGINGFACE_CO_URL_TEMPLATE": files}.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
    yield hub
    hub.stop()
