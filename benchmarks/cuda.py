"""Checks CUDA in one command, with no network.

It runs the GPU tests, and times a random model of Mistral-7B's shape against transformers' eager `generate` and the
card's memory bandwidth. Then it answers about pictures, and trains a LoRA. That needs 20 GB of GPU memory, and 16 GB of
temporary disk. Without a GPU, `--device cpu --tiny` rehearses all of it, and `--dry` counts what a GPU would do.
"""

import argparse
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks import cuda_dry
from benchmarks.common import print_setup
from tokenpace import Engine, Finished, Image, Message, Request, Run, Settings
from tokenpace.engine.backends.pytorch.weights import disable_cudnn_attention
from tokenpace.engine.core.child import run_in_child
from tokenpace.engine.core.stream import Job
from tokenpace.engine.tasks import lora
from tokenpace.engine.tasks.method import Example, Method

ROOT = Path(__file__).parents[1]
MISTRAL_7B = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
}
TINY = MISTRAL_7B | {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
PROMPT_TOKENS, REPLY_TOKENS, ROUNDS, VISITORS = 128, 128, 3, 8
PROMPT_IDS = list(range(3, 3 + PROMPT_TOKENS))
TESTS_LIMIT_S, TIMING_LIMIT_S, TRAINING_S = 180, 400, 40


def run_tests() -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "-o", "addopts=--import-mode=importlib", "-p", "no:cacheprovider"]
    try:
        tests = subprocess.run([*command, "tests/engine/backends/test_cuda.py"], cwd=ROOT, timeout=TESTS_LIMIT_S)
    except subprocess.TimeoutExpired:
        print(f"The tests were stopped after {TESTS_LIMIT_S} s.")
        return False
    return tests.returncode == 0


def save_tokenizer(folder: Path, size: int) -> None:
    """Saves a tokenizer in which the word `7` has the id 7."""
    words = Tokenizer(models.WordLevel({str(number): number for number in range(size)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.save(str(folder / "tokenizer.json"))


def now(device: str) -> float:
    if device != "cpu":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def read_bandwidth(device: str, size: int) -> float:
    """Returns bytes a second, from the best of ten passes over a buffer far larger than any cache."""
    buffer, passes = torch.ones(size // 4, device=device), []
    for _ in range(10):
        began = now(device)
        buffer.sum()
        passes.append(now(device) - began)
    return size / min(passes)


def eager_speed(model: Any, device: str) -> float:
    """Returns `generate`'s tokens a second after the first, which is how a run counts them too."""
    disable_cudnn_attention()  # as Tokenpace does, or replanning at each step would slow the baseline alone
    ids = torch.tensor([PROMPT_IDS], device=device)

    def seconds(tokens: int) -> float:
        began = now(device)
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False)
        return now(device) - began

    seconds(4)
    return statistics.median((REPLY_TOKENS - 1) / (seconds(REPLY_TOKENS) - seconds(1)) for _ in range(ROUNDS))


def config_of(shape: dict[str, int]) -> Any:
    return transformers.MistralConfig(**shape, sliding_window=None, eos_token_id=None, pad_token_id=0)


def make_model(folder: Path, shape: dict[str, int], device: str, dtype: Any) -> tuple[float, int]:
    """Saves a random model. Returns `generate`'s speed on it, and the bytes of weights that a step reads."""
    config = config_of(shape)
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
    """Returns tokens a second for one reply, the same for several at once with their prompts, and the last run."""
    _, *runs = (checked(engine.generate(request_for(target))) for _ in range(1 + ROUNDS))  # the first is cold
    began = time.perf_counter()
    events = engine.stream_batch([request_for(target)] * VISITORS)
    written = sum(checked(event.run).completion_tokens for event in events if isinstance(event, Finished))
    together = written / (time.perf_counter() - began)
    engine.models.unload()
    return statistics.median(run.decode_tps or 0.0 for run in runs), together, runs[-1]


def check_pictures(engine: Engine, scratch: Path, device: str, half: str) -> bool:
    """Asks tiny vision models about a picture. In fp32 they must give transformers' tokens, and in 16 bits not fail."""
    vision, passed = import_module("tests.support.tiny_vision"), True
    messages = [Message(role="user", content="What is this?", images=(Image(vision.noise()),))]
    for family in ("idefics3", "gemma3", "qwen3_vl"):  # plain pictures, those that look ahead, and those on a grid
        folder = vision.save_vision_model(scratch / family, family)
        exact, rough = (
            engine.generate(
                Request(
                    target=f"{folder}@{device}/{name}",
                    messages=messages,
                    settings=Settings(temperature=0, max_tokens=8),
                )
            )
            for name in ("fp32", "fp32" if (family, half) == ("gemma3", "fp16") else half)
        )
        right = exact.token_ids == vision.reference(folder, messages, 8)[1] and not rough.error
        print(f"Pictures, {family}: {'right' if right else 'WRONG'}. {rough.error or ''}", flush=True)
        passed &= right
    engine.models.unload()
    return passed


def check_training(folder: Path, output: Path, device: str) -> bool:
    """Trains a LoRA in a child process, as `tune` does. Its loss must fall."""
    examples = tuple(Example(text=f"{n} {n + 1} {n + 2}", answer=f"{100 + n % 2} 102") for n in range(10, 18))
    method = Method(name="lora", model=str(folder), examples=examples).model_dump(mode="json")
    arguments = {"method": method, "base": str(folder), "tokenizer": str(folder), "output": str(output)}
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    options = {"template": template, "device": device, "deadline": time.time() + TRAINING_S, "trust_remote_code": False}
    losses: list[float] = []
    run_in_child(Job(), "train", lora.train, arguments | options, on_data=lambda data: losses.append(data["loss"]))
    print(f"LoRA: in {len(losses)} steps the loss went from {losses[0]:.2f} to {losses[-1]:.2f}.", flush=True)
    return losses[-1] < losses[0] and (output / "adapter_model.safetensors").is_file()


def dry_run(tiny: bool, capability: float, as_json: bool) -> int:
    config = config_of(MISTRAL_7B | ({"num_hidden_layers": 8} if tiny else {}))
    counters = cuda_dry.count(config, save_tokenizer, divmod(round(10 * capability), 10))
    print(json.dumps(counters) if as_json else "\n".join(f"{name}: {value}" for name, value in counters.items()))
    over = [
        f"{name} is over its limit of {limit}." for name, limit in cuda_dry.LIMITS.items() if counters[name] > limit
    ]
    for line in over:
        print(line, file=sys.stderr)
    return 1 if over else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--tiny", action="store_true", help="a model of a few megabytes; with --dry, 8 layers")
    parser.add_argument("--dry", action="store_true", help="count compilations, KV reads and memory, with no GPU")
    parser.add_argument("--capability", type=float, default=8.0, help="of the GPU that --dry pretends; a T4 has 7.5")
    parser.add_argument("--json", action="store_true", help="print the counters of --dry as JSON")
    options = parser.parse_args()
    if options.dry:
        return dry_run(options.tiny, options.capability, options.json)
    if options.json:
        parser.error("--json needs --dry")
    device, started = options.device, time.monotonic()
    if device != "cpu" and not torch.cuda.is_available():
        raise SystemExit("torch finds no NVIDIA GPU. Without one, add --dry, or --device cpu --tiny.")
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
            if time.monotonic() - started > TIMING_LIMIT_S - 60:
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
        print()
        passed &= check_pictures(engine, Path(scratch), device, half)
        passed &= check_training(folder, Path(scratch, "adapter"), found.name)
    print(f"\nThe checks {'passed' if passed else 'FAILED'}. It all took {time.monotonic() - started:.0f} s.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
