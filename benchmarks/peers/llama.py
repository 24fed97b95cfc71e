"""llama.cpp's own program, llama-server, on the GGUF file that Tokenpace runs."""

import re
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import httpx

from benchmarks.peers.task import Task, Timing, Unavailable
from tokenpace.engine.backends.processor import unused_by

KINDS = {"int8": "q8_0", "int4": "q4_0"}
MIN_AGREEMENT = 0.6  # a sound Q4_0 file of a small model can be as low as 0.8
LOOKUPS = {
    "default": "--spec-type ngram-simple",
    "short": "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 15",
}
"""Its prompt lookup, as it comes, and set to begin as early as ours. Neither keeps anything between requests."""


class Llama:
    def __init__(
        self, file: Path | None, programs: str | None, threads: int, flash_attention: str, lookup: str | None = None
    ) -> None:
        """`file` is the very one that Tokenpace runs, or None if it could not be made."""
        if file is None:
            raise Unavailable("missing its GGUF file: run `tokenpace install llamacpp`")
        if not (server := shutil.which("llama-server", path=programs)):
            raise Unavailable("missing: build llama-server as docs/llamacpp.md says, and give `--llama FOLDER`")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        flags = f"--port {port} -t {threads} -fa {flash_attention} -c 2048 -np 1 -ngl 0 --cache-ram 0 --host 127.0.0.1"
        flags += f" {LOOKUPS[lookup]}" if lookup else ""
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
        """Timed by the server, from first token to last: streaming would charge it for HTTP, which no other pays."""
        answer = self._complete(task.prompt_ids, task.tokens, ignore_eos=task.ignore_eos, cache_prompt=False)
        timings = answer["timings"]
        if timings["prompt_n"] != len(task.prompt_ids):
            raise RuntimeError("it did not read the whole prompt")
        later = timings["predicted_n"] - 1
        rate = 1000 * later / timings["predicted_ms"] if later else None
        proposals = {name: timings[name] for name in ("draft_n", "draft_n_accepted") if name in timings}
        return Timing(timings["prompt_ms"] / 1000, rate, answer["tokens"], self._facts | proposals)

    def agreement(self, prompt_ids: list[int], reference: list[int]) -> float:
        """How often it picks the reference's next token, given those before. A badly written file rarely does."""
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
