"""Takes the pictures in docs/images/, by doing what the guides say with real models in Chromium.

Run it on a quiet machine, with TOKENPACE_HOME set to a folder that has no history yet.
"""

import argparse
import html
import io
import json
import shlex
import subprocess
import tempfile
from pathlib import Path

import PIL.Image
from playwright.sync_api import FilePayload, Page, ViewportSize, expect

from benchmarks.common import TOKENPACE
from benchmarks.page import address, chromium, serve
from tokenpace import Batch, Engine, Request, Settings
from tokenpace.ui.web.widgets.studies import study_link

ROOT = Path(__file__).parents[1]
TARGETS = ["smollm2-360m@openvino/int8", "smollm2-360m@openvino/int4"]
TOOL_CALLER = "granite-4-350m@openvino/int8"
WEATHER = {
    "name": "weather",
    "description": "Gives today's weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
TICKETS, BOTH = shlex.quote(str(ROOT / "examples/tickets.csv")), " ".join(f"-m {target}" for target in TARGETS)
STUDIES = {
    "evaluate": f"eval {TICKETS} -m smollm2-135m@auto -m smollm2-360m@auto --check choice --max-memory 2GB "
    '--prompt "Label this ticket as account, billing, bug or delivery: {{text}}"',
    "tune": f"tune {TICKETS} --name router --overwrite",
    "quality": f"quality -m {TARGETS[1]}",
    "benchmark": f"bench {BOTH} -w extract -w 512x128 --repeats 5",
    "advisor": "advise smollm2-360m@openvino --max-memory 2GB",
}
NOTES = b"""Bakery meeting, Monday
The new oven arrives on 12 March. Ana will train the morning shift.
Rye bread sold out every Saturday, so we will bake 40 more loaves.
From April the shop opens at 7 instead of 8.
"""
QUESTIONS = ["Why is the sky blue?", "Give me three names for a bakery.", "What is a prime number?"]
COMPARED = "Name three rivers, and say in one sentence where each flows."
WINDOW: ViewportSize = {"width": 1280, "height": 800}
WAIT_MS = 300_000  # a target may have to be converted first


def save(page: Page, name: str, height: int = WINDOW["height"]) -> None:
    """Saves the top of the window with 256 colours, which keeps the file small."""
    page.wait_for_timeout(1500)
    shot = PIL.Image.open(io.BytesIO(page.screenshot())).crop((0, 0, WINDOW["width"], height))
    shot.quantize(256, dither=PIL.Image.Dither.NONE).save(ROOT / f"docs/images/{name}.png", optimize=True)


def run(command: str) -> str:
    """Returns all that a command prints. Missing a requirement is a result like any other."""
    with tempfile.TemporaryDirectory() as folder:
        words = [*TOKENPACE, *shlex.split(command)]
        ran = subprocess.run(words, cwd=folder, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    print(ran.stdout)
    if ran.returncode not in (0, 3):
        raise SystemExit(f"tokenpace {command} failed.")
    return ran.stdout


def make_visit(with_batch: bool) -> None:
    settings = Settings(max_tokens=24, seed=1)
    with Engine() as engine:
        for question in QUESTIONS:
            for target in TARGETS:
                engine.generate(Request(target=target, prompt=question, settings=settings))
        if with_batch:
            engine.batch(Batch(target=TARGETS[0], prompts=QUESTIONS, settings=settings))


def open_chat(page: Page, url: str) -> None:
    page.goto(url)
    page.get_by_label("Sampling preset").select_option("greedy")


def ask(page: Page, question: str) -> None:
    replies = page.locator("#tp-transcript .tp-assistant")
    count = replies.count()
    page.get_by_placeholder("Type a message").fill(question)
    page.keyboard.press("Enter")
    expect(replies).to_have_count(count + 1, timeout=WAIT_MS)


def compare(page: Page, name: str) -> None:
    page.get_by_role("tab", name="Compare").click()
    page.locator("#tp-setup-B .tp-face .tp-note").wait_for()
    page.get_by_text("Shared prompt and sampling").click()
    page.get_by_label("Sampling preset").locator("visible=true").select_option("greedy")
    page.get_by_text("Shared prompt and sampling").click()
    page.get_by_placeholder("Ask every column").fill(COMPARED)
    page.keyboard.press("Tab")
    page.get_by_role("button", name="Compare", exact=True).click()
    page.locator("#tp-race .js-line").first.wait_for(state="attached")
    page.evaluate("scrollTo(0, 0)")
    page.mouse.move(0, 0)
    save(page, name, 720)


def everyday(page: Page) -> None:
    for with_batch in (False, True):
        make_visit(with_batch)
    with serve(*TARGETS) as server:
        open_chat(page, address(server))
        notes: FilePayload = {"name": "meeting-notes.txt", "mimeType": "text/plain", "buffer": NOTES}
        page.locator("#tp-compose input[type=file]").set_input_files(notes)
        page.locator(".tp-chip").wait_for()
        ask(page, "When does the new oven arrive?")
        ask(page, "List the three points of these notes.")
        save(page, "chat")
        page.get_by_role("button", name="Details").last.click()
        page.locator(".tp-details").last.scroll_into_view_if_needed()
        save(page, "details")
        compare(page, "compare")
        page.get_by_role("tab", name="History").click()
        page.locator("#tp-throughput .point").first.wait_for()
        save(page, "history")
        page.get_by_role("tab", name="Models").click()
        page.locator("table:visible").first.wait_for()
        save(page, "models")


def terminal(page: Page) -> None:
    command = f'generate "Name three rivers." -m {TARGETS[0]}'
    style = "margin: 0; padding: 24px; font-size: 18px; white-space: pre-wrap; color: #eee; background: #1e293b"
    printed = html.escape(f"$ tokenpace {command}\n{run(command).rstrip()}")
    page.set_content(f'<body style="margin: 0"><pre style="{style}">{printed}</pre>')
    save(page, "terminal", page.locator("pre").evaluate("text => text.offsetHeight"))


def tools(page: Page) -> None:
    with serve(TOOL_CALLER) as server:
        open_chat(page, address(server))
        page.get_by_text("Tool calls", exact=True).first.click()
        page.get_by_label("Tools").locator("visible=true").fill(json.dumps([WEATHER]))
        ask(page, "What is the weather in Paris?")
        page.get_by_label("Result of weather").fill('{"conditions": "sunny", "temperature_celsius": 21}')
        page.get_by_role("button", name="Send results").click()
        expect(page.locator("#tp-transcript .tp-assistant")).to_have_count(2, timeout=WAIT_MS)
        save(page, "tools")


def public(page: Page) -> None:
    with serve(*TARGETS, flags=["--public"]) as server:
        open_chat(page, address(server))
        ask(page, QUESTIONS[1])
        expect(page.get_by_text("is being prepared")).to_have_count(0, timeout=WAIT_MS)
        page.locator(".tp-pick:visible").first.click()
        save(page, "public")


def remote(page: Page) -> None:
    small = "HuggingFaceTB/SmolLM2-135M-Instruct@openvino/int8"
    with serve(small) as other:
        endpoint = f"--endpoint=lab={address(other)}"
        with serve(TARGETS[0], f"{small}@lab", flags=[endpoint]) as server:
            page.goto(address(server))
            compare(page, "remote")


def studies(page: Page) -> None:
    addresses = {}
    for name, command in STUDIES.items():
        run(command)
        with Engine() as engine:
            addresses[name] = study_link(engine.studies.list()[0])
    with serve() as server:
        url = address(server)
        for name, place in addresses.items():
            page.goto(f"{url}/{place}")
            page.locator(".tp-verdict:visible").wait_for()
            save(page, name)
        page.goto(f"{url}/{addresses['tune']}")
        page.locator("#tp-tune summary", has_text="Use it from a program").click()
        save(page, "program", 560)
        page.get_by_role("tab", name="History").click()
        page.get_by_role("heading", name="Saved results").evaluate("heading => heading.scrollIntoView()")
        save(page, "studies", 400)


SCENES = {scene.__name__: scene for scene in (everyday, terminal, tools, public, remote, studies)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenes", nargs="+", choices=SCENES, default=list(SCENES))
    names = parser.parse_args().scenes
    with chromium() as browser:
        for name in names:
            with browser.new_page(viewport=WINDOW) as page:
                page.set_default_timeout(WAIT_MS)
                SCENES[name](page)


if __name__ == "__main__":
    main()
