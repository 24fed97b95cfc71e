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
from packaging.requirements import Requirement

from tests.support import ROOT

SOURCES = ("tokenpace", "engine", "ui", "presets", "pyproject.toml", "requirements.txt", "README.md", "LICENSE")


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


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(route, llama, tmp_path):
    def run(*command, **options):
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    source, environment, uv = tmp_path / "source", tmp_path / "environment", (sys.executable, "-m", "uv")
    source.mkdir()
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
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
    arguments = ("generate", "Hi", "-m", f"{llama}@cpu", "--max-tokens", "2", "--json")
    assert json.loads(run(environment / "bin/tokenpace", *arguments, env=env))["completion_tokens"] == 2
