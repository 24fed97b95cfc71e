"""What import-linter cannot check."""

import ast
from collections import Counter

import pytest

from tests.support import ROOT
from tokenpace.engine.backends.registry import providers

SOURCES = {path: ast.parse(path.read_text("utf-8")) for top in ("engine", "ui") for path in (ROOT / top).rglob("*.py")}


def test_no_two_classes_share_a_name():
    names = Counter(node.name for tree in SOURCES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, times in names.items() if times > 1] == []


@pytest.mark.parametrize("folder", ["engine", "ui/web"])
def test_few_modules_lie_loose(folder):
    assert len(list((ROOT / folder).glob("*.py"))) <= 10


def test_only_the_backends_know_their_devices_by_name():
    devices = {name.partition(":")[0] for provider in providers() for name in provider.device_names} - {"cpu"}
    naming = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path, tree in SOURCES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and node.value in devices and ROOT / "engine/backends" not in path.parents
    ]
    # A remote llama.cpp server calls itself by the same word.
    assert [place for place in naming if not place.startswith("engine/serving/remote/")] == []
