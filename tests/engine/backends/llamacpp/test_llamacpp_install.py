"""The install step, with the real pip and indexes on loopback, whose packages only say what they were built for."""

import io
import os
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tokenpace import InputError, Request
from tokenpace.engine.backends import processor
from tokenpace.engine.backends.llamacpp import install, library
from tokenpace.engine.backends.llamacpp.provider import LlamaCppProvider
from tokenpace.engine.core.errors import Cancelled, ModelError, NotInstalled
from tokenpace.engine.core.stream import Job

AVX2, AVX512 = {"avx2"}, {"avx2", "avx512f"}
NAME = f"llama_cpp_python-{library.VERSION}"
BUILDER = """
import os, shutil, time
def build_wheel(folder, config_settings=None, metadata_directory=None):
    print("[1/2] Building CXX object", flush=True)
    time.sleep(float(os.environ.get("BUILD_SECONDS", 0)))
    return os.path.basename(shutil.copy("{wheel}", folder))
def prepare_metadata_for_build_wheel(folder, config_settings=None):
    import zipfile
    zipfile.ZipFile("{wheel}").extractall(folder)
    return "{name}.dist-info"
"""


def wheel(name, files):
    project, version = name.split("-")
    files = files | {
        f"{name}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {project}\nVersion: {version}\n",
        f"{name}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{name}.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return f"{name}-py3-none-any.whl", content.getvalue()


def bindings(features):
    return wheel(NAME, {"llama_cpp/__init__.py": f"llama_print_system_info = lambda: {features!r}"})


def source():
    name, built = bindings("AVX2 = 1 | AVX512 = 1 | NATIVE = 1")
    files = {
        "pyproject.toml": b'[build-system]\nrequires = []\nbuild-backend = "builder"\nbackend-path = ["."]\n',
        "builder.py": BUILDER.format(wheel=name, name=NAME).encode(),
        name: built,
    }
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as archive:
        for path, data in files.items():
            entry = tarfile.TarInfo(f"{NAME}/{path}")
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return f"{NAME}.tar.gz", content.getvalue()


class Indexes(ThreadingHTTPServer):
    """/makers/cpu stands for the makers' index, and /own for the one that pip is set to."""

    def __init__(self, folder):
        self.folder, self.requests = folder, []

        class Handler(SimpleHTTPRequestHandler):
            def log_message(handler, *arguments):
                self.requests.append(handler.path)

        super().__init__(("127.0.0.1", 0), partial(Handler, directory=folder))
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def offer(self, index, package):
        name, content = package
        folder = self.folder / index / name.partition("-")[0].replace("_", "-")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)

    def asked(self, index):
        return any(path.startswith(f"/{index}/") for path in self.requests)


@pytest.fixture
def indexes(tmp_path, monkeypatch):
    server = Indexes(tmp_path / "indexes")
    server.offer("makers/cpu", bindings("AVX2 = 1"))
    for package in (source(), *(wheel(pin.replace("==", "-"), {}) for pin in library.COMPANIONS)):
        server.offer("own", package)
    for name in [name for name in os.environ if name.startswith("PIP_")] + ["CMAKE_ARGS", "TOKENPACE_WHEEL_INDEX"]:
        monkeypatch.delenv(name, raising=False)
    settings = {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": f"{server.url}/own", "PIP_NO_CACHE_DIR": "1"}
    for name, value in {**settings, "TOKENPACE_PARTS": str(tmp_path / "parts"), "no_proxy": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(install, "MAKERS_INDEX", f"{server.url}/makers")
    monkeypatch.setattr(processor.platform, "system", lambda: "Linux")
    monkeypatch.setattr(processor.platform, "machine", lambda: "x86_64")
    yield server
    server.shutdown()
    server.server_close()


def pretend(monkeypatch, flags, compiler=True):
    for module in (library, processor):
        monkeypatch.setattr(module, "vector_flags", lambda: frozenset(flags))
    monkeypatch.setattr(processor.shutil, "which", lambda name: compiler)


@pytest.mark.parametrize(
    ("flags", "compiler", "variables", "takes_wheel"),
    [
        (AVX2, True, {}, True),
        (AVX512, True, {}, False),
        (AVX512, False, {}, True),
        ({"avx"}, False, {}, False),
        (AVX2, True, {"CMAKE_ARGS": "-DGGML_CUDA=ON"}, False),
        (AVX512, True, {"TOKENPACE_WHEEL_INDEX": "http://127.0.0.1:1"}, True),
    ],
)
def test_the_wheel_is_taken_where_it_suits(indexes, monkeypatch, flags, compiler, variables, takes_wheel):
    pretend(monkeypatch, flags, compiler)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert install.prefers_wheel() == takes_wheel


@pytest.mark.slow
def test_the_makers_wheel_is_installed_and_doctor_says_what_it_lacks(indexes, monkeypatch, engine):
    pretend(monkeypatch, AVX512, compiler=False)
    monkeypatch.setattr(install.Pip, "has_own_index", lambda pip: False)  # the test's own stands for pip's default
    assert "llamacpp" in engine.models.installable()
    list(engine.models.install("llamacpp"))
    assert (engine.models.installable(), library.part_record()["built"], indexes.asked("makers")) == ({}, False, True)
    assert not any(device.installable for device in engine.devices())
    [problem] = LlamaCppProvider().problems()
    assert "without this processor's AVX512" in problem
    pretend(monkeypatch, AVX2)
    assert not library.is_installed()  # it is another processor


@pytest.mark.slow
def test_a_users_index_is_respected_and_a_cancelled_build_goes_on(indexes, monkeypatch):
    pretend(monkeypatch, AVX2)
    monkeypatch.setenv("BUILD_SECONDS", "600")
    job = Job()
    job.emit = lambda progress: progress.fraction == 0.5 and job.cancelled.set()
    with pytest.raises(Cancelled):
        install.install(job)
    assert not library.is_installed()
    monkeypatch.delenv("BUILD_SECONDS")
    indexes.requests.clear()
    install.install(Job())
    assert "NATIVE" in library.part_record()["features"]
    assert not [path for path in indexes.requests if path.endswith(".tar.gz")]
    assert not indexes.asked("makers")
    assert not (library.cache_folder() / "build").exists()
    indexes.requests.clear()
    install.install(Job())
    assert indexes.requests == []


def test_an_index_that_was_named_is_obeyed_or_refused(indexes, monkeypatch):
    monkeypatch.setenv("TOKENPACE_WHEEL_INDEX", f"{indexes.url}/empty")
    with pytest.raises(ModelError, match="TOKENPACE_WHEEL_INDEX gave no"):
        install.install(Job())
    assert not library.is_installed()


def test_choosing_it_says_how_to_install_it_and_auto_does_not_wait(engine, llama):
    with pytest.raises(NotInstalled, match="tokenpace install llamacpp") as refusal:
        engine.generate(Request(target=f"{llama}@llamacpp/q4_0", prompt="Hi"))
    assert refusal.value.backend == "llamacpp"
    check = engine.models.check(str(llama))
    assert {option.target.device for option in check.options if option.install} == {"llamacpp"}
    assert check.choose().install is None
    with pytest.raises(InputError, match=r"no backend 'lama'\. Missing here: llamacpp"):
        engine.models.install("lama")
