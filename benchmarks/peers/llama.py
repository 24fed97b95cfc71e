"""Runs llama.cpp's own program, llama-server, on the GGUF file that Tokenpace would run."""

import re
import shutil
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx

from benchmarks.peers.task import Task, Timing, Unavailable
from tokenpace.engine.backends.processor import unused_by

MIN_AGREEMENT = 0.6  # a sound Q4_0 file of a small model can be as low as 0.8
LOOKUPS = {
    "default": "--spec-type ngram-simple",
    "short": "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 15",
}
"""The server's prompt lookup, with its defaults and set to begin as early as ours. Neither remembers requests."""


class Llama:
    def __init__(
        self,
        file: Path | None,
        programs: str | None,
        threads: int,
        flash_attention: str,
        slots: int,
        lookup: str | None,
    ) -> None:
        """`file` is the very one that Tokenpace runs, or None if it could not be made."""
        if file is None:
            raise Unavailable("missing its GGUF file: run `tokenpace install llamacpp`")
        if not (server := shutil.which("llama-server", path=programs)):
            raise Unavailable("missing: build llama-server as docs/performance.md says, and give `--llama FOLDER`")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        flags = f"--port {port} -t {threads} -fa {flash_attention} -c 2048 -np {slots} -ngl 0 --cache-ram 0"
        flags += f" --host 127.0.0.1 {LOOKUPS[lookup] if lookup else ''}"
        self._client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False)
        with tempfile.TemporaryFile() as log:
            process = subprocess.Popen([server, "-m", file, *flags.split()], stdout=log, stderr=log)
            while not self._ready():
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"llama-server ended: {log.read().decode(errors='replace')[-250:]}")
                time.sleep(0.1)
            log.seek(0)
            features = re.findall(r"system_info:.*CPU : (.*)", log.read().decode(errors="replace"))
        self._facts = {
            "build": self._client.get("/props").json().get("build_info"),
            "features": re.findall(r"(\w+) = 1", features[0]) if features else None,
        }
        if features and (unused := ", ".join(unused_by(self._facts["features"]))):
            self._facts["handicap"] = f"built without this processor's {unused}; build it from source for a fair test"

    def run(self, task: Task) -> Timing:
        """Returns the server's own timing, since streaming would charge it for HTTP, which no other pays."""
        options = {"ignore_eos": task.ignore_eos, "cache_prompt": task.reuses_prompt}
        answer = self._complete(
            task.prompt_ids, task.tokens, **options, **({"json_schema": task.schema} if task.schema else {})
        )
        timings = answer["timings"]
        if timings["prompt_n"] != len(task.prompt_ids) and not task.reuses_prompt:
            raise RuntimeError("it did not read the whole prompt")
        later = timings["predicted_n"] - 1
        rate = 1000 * later / timings["predicted_ms"] if later else None
        proposals = {name: timings[name] for name in ("draft_n", "draft_n_accepted") if name in timings}
        first_s, total_s = timings["prompt_ms"] / 1000, (timings["prompt_ms"] + timings["predicted_ms"]) / 1000
        return Timing(first_s, rate, answer["tokens"], self._facts | proposals, total_s)

    def together(self, tasks: list[Task]) -> Timing:
        """Sends the tasks at once, and returns all their tokens over all the time, with the reading of the prompts."""
        began = time.perf_counter()
        with ThreadPoolExecutor(len(tasks)) as pool:
            tokens = sum(len(timing.token_ids) for timing in pool.map(self.run, tasks))
        return Timing(None, tokens / (time.perf_counter() - began), facts=self._facts)

    def agreement(self, prompt_ids: list[int], reference: list[int]) -> float:
        """Returns how often it picks the reference's next token. With a badly written file it rarely does."""
        picks = [self._complete(prompt_ids + reference[:n], 1)["tokens"] for n in range(len(reference))]
        share = sum(pick == [token] for pick, token in zip(picks, reference, strict=True)) / len(reference)
        if share < MIN_AGREEMENT:
            raise RuntimeError(f"it picks only {share:.0%} of the reference's tokens, so its GGUF file may be wrong")
        return share

    def _complete(self, prompt_ids: list[int], tokens: int, **options: Any) -> Any:
        greedy = {"temperature": 0, "samplers": ["temperature"]}
        body = {"prompt": prompt_ids, "n_predict": tokens, "return_tokens": True, **greedy, **options}
        return self._client.post("/completion", json=body).raise_for_status().json()

    def _ready(self) -> bool:
        try:
            return self._client.get("/health").is_success
        except httpx.TransportError:
            return False
