"""Rehearses a Hugging Face Space on this machine, on loopback: python -m benchmarks.space

It needs Linux, Chromium, a checkout and about 8 GB of disk. Nothing is uploaded. Run as root, the app runs as `nobody`,
so name a --python that this user can read.
"""

import argparse
import contextlib
import json
import os
import pwd
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, expect, sync_playwright

from benchmarks.common import TOKENPACE, print_setup

ROOT = Path(__file__).parents[1]
TARGET = "smollm2-135m@openvino/int8"
ADDED_BY_THE_HUB = ("gradio[oauth,mcp]", "uvicorn>=0.14.0", "websockets>=10.4", "spaces")
WAIT_S = 300


def install(python: str, environment: Path, requirements: Path, *more: str) -> None:
    if not environment.exists():
        subprocess.run([python, "-m", "venv", environment], check=True)
    pip = [environment / "bin/python", "-m", "pip", "install", "--quiet", "--no-cache-dir", "--requirement"]
    subprocess.run([*map(str, pip), requirements, *more], check=True)


class Container:
    """A user with nothing but a Space's variables, a disk that a restart wipes, and a bucket."""

    def __init__(self, work: Path, environment: Path) -> None:
        self.home, self._log, self._python = work / "home", work / "log", environment / "bin/python"
        self._user = pwd.getpwnam("nobody") if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())
        self.variables = {
            "PATH": f"{environment / 'bin'}:/usr/bin:/bin",
            "HOME": str(self.home),
            "SYSTEM": "spaces",
            "SPACE_ID": "rehearsal/tokenpace",
            "SPACE_HOST": "rehearsal-tokenpace.hf.space",
            "GRADIO_SERVER_NAME": "127.0.0.1",
            "GRADIO_SERVER_PORT": "0",
            "HF_HUB_OFFLINE": "1",  # so only what was supplied can answer
            "TOKENPACE_BUCKET": str(work / "bucket"),
        }
        self._make(work / "bucket")

    def _make(self, folder: Path) -> None:
        folder.mkdir()
        os.chown(folder, self._user.pw_uid, self._user.pw_gid)

    def _options(self, app: Path) -> dict[str, Any]:
        user = {"user": self._user.pw_uid, "group": self._user.pw_gid, "extra_groups": []}
        return {"cwd": app, "env": self.variables, **(user if os.geteuid() == 0 else {})}

    @contextlib.contextmanager
    def started(self, app: Path) -> Iterator[str]:
        shutil.rmtree(self.home, ignore_errors=True)
        self._make(self.home)
        deadline = time.monotonic() + WAIT_S
        with (
            self._log.open("w") as log,
            subprocess.Popen([self._python, "app.py"], stdout=log, stderr=log, **self._options(app)) as server,
        ):
            try:
                while not (url := re.search(r"http://127\.0\.0\.1:\d+", self._log.read_text())):
                    if server.poll() is not None or time.monotonic() > deadline:
                        sys.exit(f"The app did not start:\n{self._log.read_text()}")
                    time.sleep(0.1)
                yield url[0]
            finally:
                server.terminate()
        if "Traceback" in self._log.read_text():
            sys.exit(f"The app logged a fault:\n{self._log.read_text()}")

    def stored_runs(self, app: Path) -> int:
        command = [str(self._python), "-m", "tokenpace", "history", "list", "--json"]
        return len(json.loads(subprocess.check_output(command, **self._options(app))))


def chat(browser: Browser, url: str, screenshot: Path | None) -> str:
    with browser.new_context() as context:
        page = context.new_page()
        deadline = time.monotonic() + WAIT_S
        while not page.request.get(f"{url}/v1/models", timeout=WAIT_S * 1000).json()["data"]:
            if time.monotonic() > deadline:
                sys.exit("The app never had its model ready.")
            time.sleep(0.5)
        page.goto(url, timeout=WAIT_S * 1000)
        expect(page.get_by_text("Runs on").first).to_be_visible(timeout=WAIT_S * 1000)
        page.get_by_placeholder("Type a message").fill("What is the capital of France?")
        page.keyboard.press("Enter")
        reply = page.locator("#tp-transcript .tp-assistant")
        expect(reply).to_contain_text("first token", timeout=WAIT_S * 1000)
        if screenshot:
            page.screenshot(path=screenshot)
        return " ".join(reply.inner_text().split())


def copy_checkout(folder: Path) -> Path:
    for name in subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder


def rehearse(work: Path, options: argparse.Namespace) -> None:
    work.chmod(0o755)
    space, environment = work / "space", (options.environment or work / "environment").resolve()
    create = ("space", "create", "rehearsal/tokenpace", "-m", options.model, "--dry-run", str(space))
    subprocess.run([*TOKENPACE, *create], cwd=ROOT, check=True)
    container, starts = Container(work, environment), 0

    def start(title: str, app: Path) -> None:
        nonlocal starts
        chromium = os.environ.get("TOKENPACE_TEST_BROWSER") or shutil.which("chromium")
        with sync_playwright() as playwright, container.started(app) as url:
            reply = chat(playwright.chromium.launch(executable_path=chromium), url, options.screenshot)
        starts, runs = starts + 1, container.stored_runs(app)
        print(f"{title}: {reply}\n  runs on the bucket: {runs}", flush=True)
        if runs != starts or any(container.home.rglob("openvino_model.bin")):
            sys.exit("A run was lost, or the model was converted again.")

    install(options.python, environment, space / "requirements.txt")
    start("On requirements.txt alone", space)
    install(options.python, environment, space / "requirements.txt", *ADDED_BY_THE_HUB)
    start("Restarted, with the packages that the Hub adds", space)
    container.variables |= {
        "TOKENPACE_CONFIG": str(space / "config.toml"),
        "TOKENPACE_SUPPLIED": str(space / "supplied"),
    }
    start("The repository as it is", copy_checkout(work / "checkout"))
    print("The rehearsal passed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default=TARGET, help="an OpenVINO target")
    parser.add_argument("--python", default=sys.executable, help="makes the environment")
    parser.add_argument("--environment", type=Path, help="keep the environment here, for another rehearsal")
    parser.add_argument("--screenshot", type=Path)
    options = parser.parse_args()
    print_setup()
    with tempfile.TemporaryDirectory(prefix="tokenpace-space-") as work:
        rehearse(Path(work), options)


if __name__ == "__main__":
    main()
