"""Collects Tokenpace's own files for a Space's hardware, from a checkout or from an installed package."""

import importlib
import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from tokenpace.engine.hosting.space.hardware import Hardware

Files = dict[str, Path | bytes]
"""Each file's local path or its content, by its path in the Space."""

APP = '''"""Starts the server from a checkout, installed or not. It is also the entry point of a Space."""

from pathlib import Path

from tokenpace.ui.cli.main import start

if __name__ == "__main__":
    start(Path(__file__).resolve().parent)
'''
# Only these kinds of file are published, so that whatever else lies in a checkout stays private.
_SUFFIXES = {
    "engine": {".py", ".cpp", ".h"},
    "presets": {".py", ".toml"},
    "ui": {".py", ".css", ".js", ".svg", ".jinja"},
}
_ABOUT = """
# Tokenpace

A playground for open language models that times every token. `tokenpace space create` made this Space, and
`config.toml` names the models that it offers.
"""


def program_files(hardware: Hardware, models: Sequence[str], preload: Sequence[str]) -> Files:
    package = _folder_of("tokenpace")
    files: Files = {f"tokenpace/{name}": package / name for name in ("__init__.py", "__main__.py")}
    for part, suffixes in _SUFFIXES.items():
        folder = _folder_of(f"tokenpace.{part}")
        for path in sorted(folder.rglob("*")):
            name = path.relative_to(folder)
            if path.suffix in suffixes and path.is_file() and not any(step[0] == "." for step in name.parts):
                files[f"tokenpace/{part}/{name.as_posix()}"] = path
    requirements, licence = _requirements_and_licence(package)
    pins = [_pinned(line, hardware) for line in requirements if line.strip() and not line.startswith("#")]
    gradio = next(line.partition("==")[2] for line in pins if line.startswith("gradio=="))
    return files | {
        "app.py": APP.encode(),
        "requirements.txt": "".join(f"{line}\n" for line in pins).encode(),
        "README.md": _card(hardware, gradio, models, preload).encode(),
        "LICENSE": licence.encode(),
    }


def _folder_of(package: str) -> Path:
    return Path(importlib.import_module(package).__path__[0]).resolve()


def _requirements_and_licence(package: Path) -> tuple[list[str], str]:
    if not (package.parent / "engine/engine.py").is_file():  # installed
        distribution = metadata.distribution("tokenpace")
        return distribution.requires or [], distribution.read_text("licenses/LICENSE") or ""
    requirements, licence = ((package.parent / name).read_text("utf-8") for name in ("requirements.txt", "LICENSE"))
    return requirements.splitlines(), licence


def _pinned(requirement: str, hardware: Hardware) -> str:
    name = re.split(r"[^\w.-]", requirement)[0]
    return f"{name}=={hardware.pins[name]}" if name in hardware.pins else requirement


def _card(hardware: Hardware, gradio: str, models: Sequence[str], preload: Sequence[str]) -> str:
    from huggingface_hub import SpaceCardData

    card = SpaceCardData(
        title="Tokenpace",
        emoji="⏱️",
        colorFrom="green",
        colorTo="gray",
        sdk="gradio",
        sdk_version=gradio,  # the Hub installs this version, whatever requirements.txt says
        python_version=hardware.python_version,
        app_file="app.py",
        license="mit",
        short_description="Run open language models and time every token",
        models=list(models),
        preload_from_hub=list(preload) or None,
    )
    front_matter = card.to_yaml(line_break="\n")
    return f"---\n{front_matter}\n---\n{_ABOUT}"
