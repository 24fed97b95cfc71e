"""Installs Tokenpace into .venv and runs it, on a machine that has only Python and pip.

python3 run.py                 serve the page
python3 run.py generate Hello  any tokenpace command
python3 run.py test            the tests; further arguments go to pytest
python3 run.py test --quick    only those that need no download, browser, server or compiler
"""

import contextlib
import ctypes
import hashlib
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
SCRIPTS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
PYTHON = SCRIPTS / ("python.exe" if os.name == "nt" else "python")
OLDEST_PYTHON, NEWEST_PYTHON = (3, 11), (3, 14)
UV = "uv==0.13.15"
BROWSERS = ("chromium", "chromium-browser", "google-chrome")

PIP_TO_UV = {"index-url": "UV_DEFAULT_INDEX", "extra-index-url": "UV_EXTRA_INDEX_URL", "find-links": "UV_FIND_LINKS"}


def step(*command: object) -> None:
    words = [str(word) for word in command]
    if subprocess.run(words, cwd=ROOT, stdout=sys.stderr).returncode:
        sys.exit(f"This step failed: {' '.join(words)}\nPut right what it printed above, and run this again.")


def uv_indexes() -> list[str]:
    """Lists the package indexes that the user has given uv, the main one first."""
    import tomllib

    variables = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX", "UV_EXTRA_INDEX_URL")
    named = (url for name in variables for url in os.environ.get(name, "").split())
    found: list[str | None] = [re.sub(r"^[\w-]+=", "", url) for url in named]
    own = Path(os.environ.get("APPDATA" if os.name == "nt" else "XDG_CONFIG_HOME") or Path.home() / ".config")
    for file in (Path(os.environ.get("UV_CONFIG_FILE") or own / "uv/uv.toml"), Path("/etc/uv/uv.toml")):
        settings = tomllib.loads(file.read_text(encoding="utf-8")) if file.is_file() else {}
        listed = sorted(settings.get("index", ()), key=lambda index: not index.get("default"))
        found += [settings.get("index-url"), settings.get("pip", {}).get("index-url"), *(i["url"] for i in listed)]
    return list(filter(None, found))


def share_index() -> bool:
    """Gives pip and uv each other's index settings. Returns whether the user has set an index."""
    listed = subprocess.run([PYTHON, "-m", "pip", "config", "list"], capture_output=True, text=True).stdout
    lines = sorted(listed.splitlines(), key=lambda line: line.startswith(":env:"))  # the later one wins
    pip = dict(re.findall(r"^(?:global|install|:env:)\.([\w-]+)='(.*)'$", "\n".join(lines), re.MULTILINE))
    if indexes := uv_indexes():
        if "index-url" not in pip:
            os.environ["PIP_INDEX_URL"] = indexes[0]
        return True
    for name in PIP_TO_UV.keys() & pip.keys():
        separator = "," if name == "find-links" else " "
        os.environ.setdefault(PIP_TO_UV[name], separator.join(pip[name].replace("\\n", " ").split()))
    if "extra-index-url" in pip:
        os.environ.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")  # as pip does
    return bool(pip.keys() & {"index-url", "extra-index-url"})


def has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def torch_build() -> str:
    """Returns the build of torch as uv names it, or "" for the usual one, which has CUDA on Linux only."""
    if os.environ.get("UV_TORCH_BACKEND"):  # uv obeys it
        return ""
    return {("linux", False): "cpu", ("win32", True): "auto"}.get((sys.platform, has_nvidia_driver()), "")


def install_torch(build: str, own_index: bool) -> None:
    """Installs that build of torch before the rest. If the user has an index, no other is asked."""
    pins = re.findall(r"^torch(?:vision)?==\S+", (ROOT / "requirements.txt").read_text(), re.MULTILINE)
    if own_index:
        wanted = [f"{pin}+cpu" for pin in pins] if build == "cpu" else []
    else:
        wanted = [*pins, f"--torch-backend={build}"]
    command = [str(PYTHON), "-m", "uv", "pip", "install", "--python", str(PYTHON), "--no-deps", "--compile-bytecode"]
    if not wanted or subprocess.run([*command, "--reinstall", *wanted], capture_output=True).returncode:
        kind = "CPU" if build == "cpu" else "CUDA"
        print(f"The {kind} build of torch is not to be had here, so the usual one is installed.", file=sys.stderr)


def install(name: str, *arguments: str) -> None:
    """Installs packages, unless the dependency lists and the GPU are unchanged, so a later start needs no network."""
    lists = b"".join(
        (ROOT / file).read_bytes() for file in ("pyproject.toml", "requirements.txt", "requirements-dev.txt")
    )
    build = torch_build()
    wanted = f"{hashlib.sha256(lists + os.fsencode(ROOT)).hexdigest()} {build}"
    stamp = ENVIRONMENT / f"installed-{name}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing {name} into {ENVIRONMENT}", file=sys.stderr)
    if is_new := not shutil.which("uv", path=SCRIPTS):
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    own_index = share_index()
    if is_new:
        step(PYTHON, "-m", "pip", "install", "--quiet", UV)
    if name == "tokenpace" and build:
        print("Installing the build of torch that suits this machine", file=sys.stderr)
        install_torch(build, own_index)
    elif name == "tokenpace" and stamp.exists() and stamp.read_text().endswith(" cpu"):  # it has a GPU now
        arguments += ("--reinstall-package=torch", "--reinstall-package=torchvision")
    # Compiled now, or the first reply would wait while Python compiles torch and transformers.
    step(PYTHON, "-m", "uv", "pip", "install", "--python", PYTHON, "--compile-bytecode", *arguments)
    stamp.write_text(wanted)


def link_packages() -> None:
    """Nests the folders as the wheel does, so that an editor can follow `tokenpace.engine`."""
    for name in ("engine", "presets", "ui"):
        link = ROOT / "tokenpace" / name
        if link.is_dir():
            continue
        with contextlib.suppress(OSError):  # a disk without links: Tokenpace runs all the same
            if os.name == "nt":  # a junction needs no administrator
                subprocess.run(["cmd", "/c", "mklink", "/J", link, ROOT / name], capture_output=True)
            else:
                link.symlink_to(Path("..", name))


def install_browser() -> None:
    if os.environ.get("TOKENPACE_TEST_BROWSER") or any(map(shutil.which, BROWSERS)):
        return
    if not install_from_debian("chromium"):
        step(PYTHON, "-m", "playwright", "install", "chromium")


def install_from_debian(package: str) -> bool:
    if not (shutil.which("apt-get") and os.geteuid() == 0 and "ID=debian" in Path("/etc/os-release").read_text()):
        return False
    step("apt-get", "update", "-qq")
    step("env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-y", "-qq", package)
    return True


def find_postgres() -> Path | None:
    """Finds the folder of PostgreSQL's programs, which Debian keeps off the PATH."""
    found = [*Path("/usr/lib/postgresql").glob("*/bin/initdb"), shutil.which("initdb")]
    return next((Path(program).resolve().parent for program in found if program), None)


def main() -> None:
    if not OLDEST_PYTHON <= sys.version_info[:2] <= NEWEST_PYTHON:
        oldest, newest = (f"{major}.{minor}" for major, minor in (OLDEST_PYTHON, NEWEST_PYTHON))
        sys.exit(
            f"Tokenpace's libraries are built for Python {oldest} to {newest}, and this is {sys.version.split()[0]}. "
            f"Run it with one of those, as in: python{newest} run.py"
        )
    install("tokenpace", "--editable", ".")
    link_packages()
    command = [str(SCRIPTS / "tokenpace"), *sys.argv[1:]]
    if sys.argv[1:2] == ["test"]:
        install("test-tools", "--requirement", "requirements-dev.txt")
        if "--quick" not in sys.argv:
            install_browser()
            if not find_postgres():
                install_from_debian("postgresql")
        os.chdir(ROOT)
        processes = ["--numprocesses", "2"] if "--quick" in sys.argv else []
        command = [str(PYTHON), "-m", "pytest", *processes, *sys.argv[2:]]
    if os.name == "nt":
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)


if __name__ == "__main__":
    main()
