"""Takes the pictures in docs/images/: a chat, a comparison and History, with real models in Chromium.

Run it on a quiet machine, with TOKENPACE_HOME set to a folder that has no history yet.
"""

import argparse
import io
from pathlib import Path

import PIL.Image
from playwright.sync_api import Browser, Page, ViewportSize, expect

from benchmarks.common import MODEL
from benchmarks.page import address, chromium, serve
from tokenpace import Batch, Engine, Request, Settings

NOTES = b"""Bakery meeting, Monday
The new oven arrives on 12 March. Ana will train the morning shift.
Rye bread sold out every Saturday, so we will bake 40 more loaves.
From April the shop opens at 7 instead of 8.
"""
QUESTIONS = ["Why is the sky blue?", "Give me three names for a bakery.", "What is a prime number?"]
COMPARED = "Name three rivers, and say in one sentence where each flows."
WINDOW: ViewportSize = {"width": 1280, "height": 800}
WAIT_MS = 900_000  # a target may have to be converted first


def save(page: Page, path: Path) -> None:
    """Saves the window with 256 colours, which keeps the file small."""
    page.wait_for_timeout(1500)
    PIL.Image.open(io.BytesIO(page.screenshot())).quantize(256, dither=PIL.Image.Dither.NONE).save(path, optimize=True)


def make_visit(targets: list[str], with_batch: bool) -> None:
    settings = Settings(max_tokens=24, seed=1)
    with Engine() as engine:
        for question in QUESTIONS:
            for target in targets:
                engine.generate(Request(target=target, prompt=question, settings=settings))
        if with_batch:
            engine.batch(Batch(target=targets[0], prompts=QUESTIONS, settings=settings))


def take_pictures(browser: Browser, url: str, folder: Path) -> None:
    page = browser.new_page(viewport=WINDOW)
    page.set_default_timeout(WAIT_MS)
    page.goto(url)
    page.get_by_label("Sampling preset").select_option("greedy")
    page.locator("#tp-compose input[type=file]").set_input_files(
        {"name": "meeting-notes.txt", "mimeType": "text/plain", "buffer": NOTES}
    )
    page.locator(".tp-chip").wait_for()
    for turn, question in enumerate(["When does the new oven arrive?", "List the three points of these notes."], 1):
        page.get_by_placeholder("Type a message").fill(question)
        page.keyboard.press("Enter")
        expect(page.locator("#tp-transcript .tp-assistant")).to_have_count(turn, timeout=WAIT_MS)
    save(page, folder / "chat.png")

    page.get_by_role("tab", name="Compare").click()
    page.locator("#tp-setup-B .tp-face .tp-note").wait_for()
    page.get_by_text("Shared prompt and sampling").click()
    page.get_by_label("Sampling preset").locator("visible=true").select_option("greedy")
    page.get_by_text("Shared prompt and sampling").click()
    page.get_by_placeholder("One message for every column").fill(COMPARED)
    page.keyboard.press("Tab")
    page.get_by_role("button", name="Compare", exact=True).click()
    page.locator("#tp-race .js-line").first.wait_for(state="attached")
    page.evaluate("scrollTo(0, 0)")
    page.mouse.move(0, 0)
    page.set_viewport_size({"width": 1280, "height": 720})  # down to the table
    save(page, folder / "compare.png")

    page.set_viewport_size(WINDOW)
    page.get_by_role("tab", name="History").click()
    page.locator("#tp-throughput .point").first.wait_for()
    save(page, folder / "history.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=[f"{MODEL}@openvino/int8", f"{MODEL}@openvino/int4"])
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "docs/images")
    options = parser.parse_args()
    for with_batch in (False, True):
        make_visit(options.targets, with_batch)
    with serve(*options.targets) as server, chromium() as browser:
        take_pictures(browser, address(server), options.output)


if __name__ == "__main__":
    main()
