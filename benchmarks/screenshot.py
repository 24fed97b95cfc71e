"""Takes the README's picture: a comparison of real targets, in Chromium. Run it on a quiet machine."""

import argparse
from pathlib import Path

from benchmarks.common import MODEL
from benchmarks.page import address, chromium, serve

QUESTION = "Name three rivers, and say in one sentence where each flows."
WAIT_MS = 900_000  # a target may have to be converted first


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=[f"{MODEL}@openvino/int8", f"{MODEL}@openvino/int4"])
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "docs/screenshot.png")
    options = parser.parse_args()
    with serve(*options.targets) as server, chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.set_default_timeout(WAIT_MS)
        page.goto(f"{address(server)}/#compare")
        page.locator("#tp-setup-B .tp-face .tp-note").wait_for()
        page.get_by_role("radio", name=f"{len(options.targets)} columns").check()
        page.get_by_text("Shared prompt and sampling").click()
        page.get_by_label("Sampling preset").locator("visible=true").select_option("greedy")
        page.get_by_text("Shared prompt and sampling").click()
        race = page.locator("#tp-race .js-line").first
        for _ in range(2):  # the first time, models and Plotly are still being loaded
            page.get_by_role("button", name="New comparison").click()
            race.wait_for(state="detached")
            page.get_by_placeholder("One message for every column").fill(QUESTION)
            page.get_by_role("button", name="Compare", exact=True).click()
            race.wait_for(state="attached")
        page.mouse.move(0, 0)
        page.wait_for_timeout(2000)
        bottom = page.locator("#tp-race").evaluate("plot => plot.getBoundingClientRect().bottom + scrollY")
        page.screenshot(path=options.output, full_page=True, clip={"x": 0, "y": 0, "width": 1280, "height": bottom})


if __name__ == "__main__":
    main()
