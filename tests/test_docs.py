import re
import runpy

import pytest

from tests.support import ROOT
from tests.support.timing import steady_machine
from tokenpace import EvalRequest
from tokenpace.engine.measures.checks.registry import CHECKS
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


def test_the_reference_is_what_the_code_says():
    made = runpy.run_path(str(ROOT / "docs/make_reference.py"))
    assert made["PAGE"].read_text("utf-8") == made["reference"](), "Run python docs/make_reference.py"


@pytest.mark.slow
def test_the_example_of_a_new_check_scores_replies(engine, script, llama, monkeypatch):
    names = {}
    exec(example("python", "architecture.md"), names)
    monkeypatch.setitem(CHECKS, "starts-with", names["StartsWithCheck"])
    script.reply = "Yes, it is."
    steady_machine(monkeypatch)
    cases = [{"prompt": "One?", "answer": "Yes"}, {"prompt": "Two?", "answer": "it is"}]
    report = engine.evaluate(EvalRequest(targets=f"{llama}@cpu", cases=cases, check="starts-with"))
    assert [case.passed for case in report.rows[0].cases] == [True, False]
