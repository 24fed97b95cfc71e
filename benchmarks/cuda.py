"""Checks CUDA in one command, with no network: the GPU tests, then a random model of Mistral-7B's shape, timed
against transformers' eager `generate` and against the card's memory bandwidth.

It needs 16 GB of GPU memory and of temporary disk. `--device cpu --tiny` rehearses it without a GPU.
"""

import argparse
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.common import print_setup
from tokenpace import Engine, Finished, Request, Run, Settings

ROOT = Path(__file__).parents[1]
MISTRAL_7B = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
TINY = MISTRAL_7B | {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
PROMPT_TOKENS, REPLY_TOKENS, ROUNDS, VISITORS = 128, 128, 3, 8
PROMPT_IDS = list(range(3, 3 + PROMPT_TOKENS))
TESTS_LIMIT_S, TOTAL_LIMIT_S = 180, 450


def run_tests() -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "-o", "addopts=--import-mode=importlib", "-p", "no:cacheprovider"]
    try:
        tests = subprocess.run([*command, "tests/engine/backends/test_cuda.py"], cwd=ROOT, timeout=TESTS_LIMIT_S)
    except subprocess.TimeoutExpired:
        print(f"The tests were stopped after {TESTS_LIMIT_S} s.")
        return False
    return tests.returncode == 0


def save_tokenizer(folder: Path, size: int) -> None:
    """The word `7` is the id 7."""
    words = Tokenizer(models.WordLevel({str(number): number for number in range(size)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.save(str(folder / "tokenizer.json"))


def now(device: str) -> float:
    if device != "cpu":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def read_bandwidth(device: str, size: int) -> float:
    """Bytes a second, in the best of ten passes over a buffer far larger than any cache."""
    buffer, passes = torch.ones(size // 4, device=device), []
    for _ in range(10):
        began = now(device)
        buffer.sum()
        passes.append(now(device) - began)
    return size / min(passes)


def eager_speed(model: Any, device: str) -> float:
    """Tokens a second after the first, which is how a run counts them too."""
    ids = torch.tensor([PROMPT_IDS], device=device)

    def seconds(tokens: int) -> float:
        began = now(device)
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False)
        return now(device) - began

    seconds(4)
    return statistics.median((REPLY_TOKENS - 1) / (seconds(REPLY_TOKENS) - seconds(1)) for _ in range(ROUNDS))


def make_model(folder: Path, shape: dict[str, int], device: str, dtype: Any) -> tuple[float, int]:
    """Saves it. Returns `generate`'s speed on it, and the bytes of weights that a step reads."""
    config = transformers.MistralConfig(**shape, sliding_window=None, eos_token_id=None, pad_token_id=0)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    model.save_pretrained(folder)
    save_tokenizer(folder, shape["vocab_size"])
    table = model.get_input_embeddings().weight  # only one of its rows is read
    return eager_speed(model, device), sum(weights.nbytes for weights in model.parameters() if weights is not table)


def request_for(target: str) -> Request:
    settings = Settings(temperature=0, max_tokens=REPLY_TOKENS, ignore_eos=True, speculate=False)
    return Request(target=target, prompt=" ".join(map(str, PROMPT_IDS)), raw=True, settings=settings, reuse_key=None)


def checked(run: Run) -> Run:
    if (run.prompt_tokens, run.completion_tokens) != (PROMPT_TOKENS, REPLY_TOKENS):
        raise SystemExit(f"{run.target} read {run.prompt_tokens} tokens and wrote {run.completion_tokens}: {run.error}")
    return run


def time_tokenpace(engine: Engine, target: str) -> tuple[float, float, Run]:
    """Tokens a second for one reply, and for several together with their prompts' time counted; and a run."""
    _, *runs = (checked(engine.generate(request_for(target))) for _ in range(1 + ROUNDS))  # the first one compiles
    began = time.perf_counter()
    events = engine.stream_batch([request_for(target)] * VISITORS)
    written = sum(checked(event.run).completion_tokens for event in events if isinstance(event, Finished))
    together = written / (time.perf_counter() - began)
    engine.models.unload()
    return statistics.median(run.decode_tps or 0.0 for run in runs), together, runs[-1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--tiny", action="store_true", help="a model of a few megabytes")
    options = parser.parse_args()
    device, started = options.device, time.monotonic()
    if device != "cpu" and not torch.cuda.is_available():
        raise SystemExit("torch finds no NVIDIA GPU. To rehearse without one, add --device cpu --tiny.")
    os.environ["HF_HUB_OFFLINE"] = "1"  # for the tests
    transformers.utils.logging.disable_progress_bar()
    print_setup()
    passed = run_tests()
    with tempfile.TemporaryDirectory(prefix="tokenpace-") as scratch, Engine(Path(scratch, "home")) as engine:
        found = next((one for one in engine.devices() if device in (one.name, one.kind)), None)
        if found is None or found.unavailable:
            raise SystemExit(f"{device} cannot be used: {found.unavailable if found else 'there is no such device'}.")
        half, dtype = ("bf16", torch.bfloat16) if "bf16" in found.precisions else ("fp16", torch.float16)
        bandwidth, folder = read_bandwidth(device, 2**28 if options.tiny else 2**31), Path(scratch, "model")
        eager, step_bytes = make_model(folder, TINY if options.tiny else MISTRAL_7B, device, dtype)
        gc.collect()
        torch.cuda.empty_cache()
        limit = bandwidth / step_bytes
        print(f"\n{found.label} reads {bandwidth / 1e9:.0f} GB/s, which allows {limit:.0f} tokens/s in {half}.\n")
        print(f"| | tokens/s | against `generate` | of the bandwidth | {VISITORS} at once | compiled |\n{'|---' * 6}|")
        print(f"| `generate`, {half} | {eager:.1f} | 1 | {eager / limit:.0%} | | no |", flush=True)
        for precision in (name for name in (half, "int4", "int8") if name in found.precisions):
            if time.monotonic() - started > TOTAL_LIMIT_S - 60:
                print(f"| Tokenpace, {precision} | left out, for lack of time | | | | |")
                continue
            speed, together, run = time_tokenpace(engine, f"{folder}@{device}/{precision}")
            share = f"{speed / limit:.0%}" if precision == half else ""
            compiled = "yes" if run.runtime.details.get("compiled") else "no"
            cells = [
                f"{speed:.1f}",
                f"{speed / eager:.2f}",
                share,
                f"{together:.1f}",
                " ".join([compiled, *run.warnings]),
            ]
            print(f"| Tokenpace, {precision} | {' | '.join(cells)} |", flush=True)
    print(f"\nThe tests {'passed' if passed else 'FAILED'}. It all took {time.monotonic() - started:.0f} s.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
