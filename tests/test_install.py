"""Which build of torch `run.py` takes, and from where."""

import io
import os
import sys
import threading
import venv
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import metadata
from pathlib import Path

import pytest

import run


def wheel(name, version):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        info = f"{name}-{version}.dist-info"
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return data.getvalue()


class Index(BaseHTTPRequestHandler):
    """Also the proxy for every other host, to which it lets nothing through."""

    def do_GET(self):
        name = self.path.strip("/").rpartition("/")[2]
        if name.endswith(".whl"):
            body = wheel(*name.replace("%2B", "+").split("-")[:2])
        else:
            release = metadata.version(name).partition("+")[0]
            files = [f"{name}-{release}{build}-py3-none-any.whl" for build in self.server.builds]
            body = "".join(f'<a href="/{file}">{file}</a>' for file in files).encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def do_CONNECT(self):
        self.server.elsewhere.append(self.path)
        self.send_error(403)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def index(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Index)
    server.url, server.builds, server.elsewhere = f"http://127.0.0.1:{server.server_port}", ["", "+cpu"], []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    before = dict(os.environ)
    for name in before:
        if name.upper().startswith(("PIP_", "UV_")) or name.upper().endswith("_PROXY"):
            del os.environ[name]
    os.environ.update(HTTPS_PROXY=server.url, PIP_CONFIG_FILE=os.devnull, XDG_CONFIG_HOME=str(tmp_path))
    os.environ.update(UV_NO_CACHE="1", UV_HTTP_RETRIES="0")
    venv.create(tmp_path / "environment", symlinks=True)
    (server.packages,) = tmp_path.glob("environment/lib/*/site-packages")
    for tool in ("pip", "uv"):
        (server.packages / tool).symlink_to(metadata.distribution(tool).locate_file(tool))
    (tmp_path / "environment/bin/uv").symlink_to(Path(sys.executable).with_name("uv"))
    monkeypatch.setattr(run, "PYTHON", tmp_path / "environment/bin/python")
    yield server
    os.environ.clear()
    os.environ.update(before)
    server.shutdown()


def installed(index):
    return sorted(path.name.removesuffix(".dist-info").partition("+")[2] for path in index.packages.glob("torch*-info"))


@pytest.mark.parametrize(
    ("platform", "gpu", "build"),
    [
        ("linux", False, "cpu"),
        ("linux", True, ""),
        ("win32", True, "auto"),
        ("win32", False, ""),
        ("darwin", False, ""),
    ],
)
def test_the_build_suits_the_machine(monkeypatch, platform, gpu, build):
    monkeypatch.setattr(run, "has_nvidia_driver", lambda: gpu)
    monkeypatch.delenv("UV_TORCH_BACKEND", raising=False)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        assert run.torch_build() == build


@pytest.mark.slow
@pytest.mark.parametrize("way", ["PIP_INDEX_URL", "UV_DEFAULT_INDEX", "pip.conf", "uv/uv.toml"])
def test_the_users_index_gives_the_cpu_build_and_no_other_is_contacted(index, tmp_path, way):
    url = f"{index.url}/simple"
    files = {"pip.conf": f"[global]\nindex-url = {url}", "uv/uv.toml": f'[[index]]\nurl = "{url}"\ndefault = true'}
    if way in files:
        (tmp_path / way).parent.mkdir(exist_ok=True)
        (tmp_path / way).write_text(files[way])
    os.environ.update(
        {"PIP_CONFIG_FILE": str(tmp_path / way)} if way == "pip.conf" else {} if way in files else {way: url}
    )
    run.install_torch("cpu", run.share_index())
    assert (installed(index), index.elsewhere) == (["cpu", "cpu"], [])
    assert way == "pip.conf" or os.environ["PIP_INDEX_URL"] == url  # for pip, which installs uv


@pytest.mark.slow
def test_an_index_without_a_cpu_build_is_still_the_only_one(index, capsys):
    index.builds, os.environ["PIP_INDEX_URL"] = [""], f"{index.url}/simple"
    run.install_torch("cpu", run.share_index())
    assert (installed(index), index.elsewhere) == ([], [])
    assert "the usual one is installed" in capsys.readouterr().err
