"""llama.cpp, through its server."""

import re
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import httpx
from filelock import FileLock

from benchmarks.peers.gguf_file import quantized
from benchmarks.peers.libraries import require
from benchmarks.peers.task import Task, Timing, Unavailable

KINDS = {"int8": "Q8_0", "int4": "Q4_0"}
MIN_AGREEMENT = 0.6  # a sound Q4_0 file of a small model can be as low as 0.8


class Llama:
    def __init__(
        self, source: Path, file: Path, kind: str, programs: str | None, threads: int, flash_attention: str
    ) -> None:
        server, quantizer = (shutil.which(name, path=programs) for name in ("llama-server", "llama-quantize"))
        if not server or not quantizer:
            raise Unavailable(
                "missing: build it, or `micromamba create -p FOLDER -c conda-forge 'llama.cpp=*=cpu*'`; "
                "then give `--llama FOLDER/bin`"
            )
        require("gguf", "benchmarks/requirements.txt")
        with FileLock(f"{file}.lock"):
            quantized(source, file, kind, quantizer)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        flags = f"--port {port} -t {threads} -fa {flash_attention} -c 2048 -np 1 -ngl 0 --cache-ram 0 --host 127.0.0.1"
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
        if features and _cpu_has_avx2() and "AVX2" not in self._facts["features"]:
            self._facts["handicap"] = "built without this processor's AVX2; build it from source for a fair test"

    def run(self, task: Task) -> Timing:
        """Timed by the server, from first token to last: streaming would charge it for HTTP, which no other pays."""
        answer = self._complete(task.prompt_ids, task.tokens, ignore_eos=task.ignore_eos, cache_prompt=False)
        timings = answer["timings"]
        if timings["prompt_n"] != len(task.prompt_ids):
            raise RuntimeError("it did not read the whole prompt")
        rate = 1000 * (timings["predicted_n"] - 1) / timings["predicted_ms"]
        return Timing(timings["prompt_ms"] / 1000, rate, answer["tokens"], self._facts)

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


def _cpu_has_avx2() -> bool:
    """conda-forge builds for any x86 processor, which makes llama.cpp several times slower."""
    info = Path("/proc/cpuinfo")
    return info.exists() and "avx2" in info.read_text().split()
