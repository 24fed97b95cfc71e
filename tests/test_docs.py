import re

import pytest

from tests.support import ROOT
from tokenpace.engine.presets import Presets

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def example(language, page="using.md"):
    (code,) = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.S)
    return code


@pytest.mark.slow
def test_the_python_example_runs(capsys):
    exec(example("python"), {})
    assert float(capsys.readouterr().out.split()[-1]) > 0


@pytest.mark.slow
def test_the_tools_example_runs():
    names = {}
    exec(example("python", "thinking.md"), names)
    assert names["run"].tool_calls[0].name == "weather"


def test_the_preset_example_loads():
    presets = Presets()
    presets.add(example("toml"), "using.md")
    assert (presets.problems, presets.settings("wild").temperature) == ([], 1.4)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", re.sub("`.*?`", "", page.read_text(encoding="utf-8"))):
        linked = page.parent / path if path else page
        assert linked.exists()
        if anchor:
            assert f"# {anchor.replace('-', ' ')}\n" in re.sub(
                "[,']", "", linked.read_text("utf-8").lower().replace("-", " ")
            )
