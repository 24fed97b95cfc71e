import json
import os
import shutil
import site
import subprocess
import sys
import tomllib
import venv
from importlib import metadata

import pytest
from huggingface_hub import metadata_load
from packaging.requirements import Requirement

from tests.support import ROOT
from tokenpace.engine.hosting.space.hardware import Hardware
from tokenpace.engine.hosting.space.program import program_files

SOURCES = ("tokenpace", "engine", "ui", "presets", "pyproject.toml", "requirements.txt", "README.md", "LICENSE")
SOURCES += (".gitignore",)


def requirements():
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    return [Requirement(line) for line in lines if not line.startswith("#")]


def test_requirements_are_exact_and_are_what_is_tested():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert "dependencies" not in project["project"]
    for requirement in requirements():
        (specifier,) = requirement.specifier
        assert (specifier.operator, requirement.url) == ("==", None)
        if not requirement.marker or requirement.marker.evaluate():
            assert metadata.version(requirement.name) in requirement.specifier


def test_the_pins_allow_what_a_space_installs_beside_them():
    """The Hub gives pip requirements.txt, gradio[oauth,mcp] and spaces at once."""
    pins = {pin.name: next(iter(pin.specifier)).version for pin in requirements()}
    for need in map(Requirement, [*metadata.requires("gradio"), *metadata.requires("spaces")]):
        if need.name in pins and (not need.marker or any(need.marker.evaluate({"extra": e}) for e in ("oauth", "mcp"))):
            assert pins[need.name] in need.specifier, need


def test_the_repository_is_the_space_that_the_command_makes(tmp_path):
    files = program_files(Hardware("cpu-basic"), [], [])
    (tmp_path / "README.md").write_bytes(files["README.md"])
    card = metadata_load(ROOT / "README.md")
    assert card | {"models": []} == metadata_load(tmp_path / "README.md")
    assert (card["sdk_version"], len(card["short_description"]) <= 60) == (metadata.version("gradio"), True)
    assert (ROOT / card["app_file"]).read_bytes() == files["app.py"]
    for folder in ("engine", "ui", "presets"):
        wanted = {path for path in (ROOT / folder).rglob("*.*") if path.suffix != ".pyc"}
        assert {path for name, path in files.items() if name.startswith(f"tokenpace/{folder}/")} == wanted


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(route, llama, tmp_path):
    def run(*command, **options):
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    source, environment, uv = tmp_path / "source", tmp_path / "environment", (sys.executable, "-m", "uv")
    source.mkdir()
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, source / name, symlinks=True)
        else:
            shutil.copy(ROOT / name, source / name)
    if route == "wheel":
        run(*uv, "build", "--wheel", "--out-dir", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        for command in ("init", "add .", "-c user.name=Test -c user.email=test@example.invalid commit -m Test"):
            run("git", *command.split(), cwd=source)
        package = f"git+{source.as_uri()}"
    venv.create(environment, symlinks=True)
    run(*uv, "pip", "install", "--python", environment, "--no-deps", package)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])

    assert {path.name.partition("-")[0] for path in packages.iterdir() if path.is_dir()} == {"tokenpace"}
    for folder in ("engine", "ui", "presets"):
        wanted, installed = (
            {path.relative_to(top) for path in top.rglob("*.*") if path.suffix != ".pyc"}
            for top in (ROOT / folder, packages / "tokenpace" / folder)
        )
        assert installed == wanted
    (distribution,) = metadata.distributions(path=[str(packages)])
    assert set(map(Requirement, distribution.requires)) == set(requirements())

    (tmp_path / "engine.py").write_text("raise SystemExit('the user has an engine.py of their own')")
    env = {**os.environ, "PYTHONPATH": ""}
    python = environment / "bin/python"
    assert str(packages) in run(python, "-c", "import tokenpace.engine.engine as e; print(e.__file__)", env=env)
    if route == "git":  # the same files, so once is enough to load a model from them
        assert "generate" in run(environment / "bin/tokenpace", "--help", env=env)
        return
    arguments = ("generate", "Hi", "-m", f"{llama}@openvino/fp16", "--max-tokens", "2", "--json")
    assert json.loads(run(environment / "bin/tokenpace", *arguments, env=env))["completion_tokens"] == 2

    listing = (
        "from tokenpace.engine.hosting.space.program import *; import json;"
        "files = program_files(Hardware('t4-small'), [], []);"
        "print(json.dumps({n: (f if isinstance(f, bytes) else f.read_bytes()).decode() for n, f in files.items()}))"
    )
    from_package, from_checkout = (
        json.loads(run(python, "-c", listing, env=env, cwd=folder)) for folder in (environment, source)
    )
    for space in (from_package, from_checkout):
        space["requirements.txt"] = set(map(Requirement, space["requirements.txt"].splitlines()))
    assert from_package == from_checkout
