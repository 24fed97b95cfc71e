import contextlib
import gc
import os
import shutil

import pytest
from hypothesis import HealthCheck, settings
from platformdirs import user_cache_path

from tests.support import tiny
from tests.support.scripted import Script, use_backend
from tests.support.warm_exporter import WarmExporter
from tokenpace import Engine
from tokenpace.engine.backends.openvino.kernel.build import finished_build
from tokenpace.engine.core.stream import Job
from tokenpace.engine.models import conversion

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Optional backends are missing, whatever this machine has, except in the tests that ask for them.
# The exporter's libraries are installed in this folder, once for the machine.
os.environ.setdefault("TOKENPACE_TEST_PARTS", os.environ.get("TOKENPACE_PARTS", ""))
os.environ["TOKENPACE_PARTS"] = str(user_cache_path("tokenpace-tests", appauthor=False))
os.environ["OLLAMA_MODELS"] = os.devnull


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Leave out the tests that are marked slow.")


def pytest_configure(config):
    config.addinivalue_line("markers", "places(*names): where a storage test keeps its database")
    config.addinivalue_line("markers", "cold_exporter: exports in the product's own child process")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Of several processes, one has the shared conversions and all compression: none twice, and never two at once."""
    for item in items:
        if "shared_engine" in item.fixturenames or item.path.name in ("test_conversion.py", "test_first_visit.py"):
            item.add_marker(pytest.mark.xdist_group("converting"))
    if config.option.quick:
        config.hook.pytest_deselected(items=[item for item in items if is_slow(item)])
        items[:] = [item for item in items if not is_slow(item)]


def is_slow(item):
    return bool(
        item.get_closest_marker("slow")
        or {"shared_engine", "postgres", "browser", "installed"} & set(item.fixturenames)
    )


@pytest.fixture(scope="session", autouse=True)
def kernel_build():
    """The kernel is compiled once for the machine. Waiting for it here gives every test the same matrix products."""
    return finished_build(Job())


@pytest.fixture(autouse=True)
def frozen_heap():
    """Each load and unload collects garbage, and would walk through all the objects of torch and Gradio each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """No test touches the user's own data."""
    monkeypatch.setenv("TOKENPACE_HOME", str(tmp_path / "home"))
    for name in ("TOKENPACE_MEMORY_BUDGET", "TOKENPACE_DATABASE_URL", "TOKENPACE_BUCKET", "SPACE_ID"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


@pytest.fixture(scope="session")
def warm_exporter():
    with contextlib.closing(WarmExporter()) as exporter:
        yield exporter


@pytest.fixture(autouse=True)
def quick_exports(request, warm_exporter, monkeypatch):
    """An export that fails is repeated in the product's own child, so that every error is the real one."""
    if request.node.get_closest_marker("cold_exporter") or not hasattr(os, "fork"):
        return
    real = conversion.run_in_child

    def run(job, stage, function, arguments, *limits):
        if not (warm_exporter.serves(function, arguments) and warm_exporter.run(arguments)):
            real(job, stage, function, arguments, *limits)

    monkeypatch.setattr(conversion, "run_in_child", run)


@pytest.fixture
def engine(home):
    with Engine() as engine:
        yield engine


@pytest.fixture(scope="session")
def shared_engine(tmp_path_factory):
    """For tests that only read models, so that each is converted once."""
    with Engine(tmp_path_factory.mktemp("shared")) as engine:
        yield engine
    shutil.rmtree(engine.home)


@pytest.fixture(scope="session")
def postgres():
    from tests.support.postgres import Postgres

    server = Postgres()
    yield server
    server.remove()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("models") / "llama")


@pytest.fixture(scope="session")
def converted(shared_engine, llama):
    """Precision → the tiny model's folder in the shared store."""

    def folder(precision):
        list(shared_engine.models.convert(f"{llama}@openvino/{precision}"))
        return shared_engine.models.stored(f"{llama}@openvino/{precision}")[0].folder

    return folder


@pytest.fixture(scope="session")
def roomy_llama(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("models") / "roomy", max_position_embeddings=16384)


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """Kind → the folder of a tiny one."""
    from tests.support.tiny_vision import save_vision_model

    root = tmp_path_factory.mktemp("vision")
    return lambda kind="idefics3": root / kind if (root / kind).exists() else save_vision_model(root / kind, kind)


@pytest.fixture
def script(monkeypatch):
    script = Script(tiny.byte_level_bpe())
    use_backend(monkeypatch, lambda files: script)
    return script


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """The folder of a tiny sentence encoder, which `shared_engine` converts once."""
    from tests.support.tasks import save_encoder

    return save_encoder(tmp_path_factory.mktemp("models") / "encoder", prompts={"query": "query: "})
