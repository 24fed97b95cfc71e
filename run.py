"""Installs Tokenpace into .venv and runs it, on a machine that has only Python and pip.

python3 run.py                 serve the page
python3 run.py generate Hello  any tokenpace command
python3 run.py test            the tests; further arguments go to pytest
"""

import contextlib
import hashlib
import os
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


def step(*command: object) -> None:
    words = [str(word) for word in command]
    if subprocess.run(words, cwd=ROOT, stdout=sys.stderr).returncode:
        sys.exit(f"This step failed: {' '.join(words)}\nPut right what it printed above, and run this again.")


def install(name: str, *arguments: str) -> None:
    """Skipped, and so needing no network, while the lists of dependencies stay the same."""
    lists = b"".join(
        (ROOT / file).read_bytes() for file in ("pyproject.toml", "requirements.txt", "requirements-dev.txt")
    )
    wanted = hashlib.sha256(lists + os.fsencode(ROOT)).hexdigest()
    stamp = ENVIRONMENT / f"installed-{name}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing {name} into {ENVIRONMENT}", file=sys.stderr)
    if not shutil.which("uv", path=SCRIPTS):
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
        step(PYTHON, "-m", "pip", "install", "--quiet", UV)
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
    """The folder of the server's programs, which Debian keeps off the PATH."""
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
        install_browser()
        if not find_postgres():
            install_from_debian("postgresql")
        os.chdir(ROOT)
        command = [str(PYTHON), "-m", "pytest", *sys.argv[2:]]
    if os.name == "nt":
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)


if __name__ == "__main__":
    main()
