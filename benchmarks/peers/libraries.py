"""The peers that are Python libraries. Each gets token ids, so none pays for a template or a tokenizer."""

import threading
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from benchmarks.peers.task import Arrivals, Task, Timing, Unavailable
from tokenpace.engine.backends.openvino.exporter import install_libraries, use_libraries
from tokenpace.engine.core.stream import Job

# The lookup of openvino-genai's own sample.
LOOKUP = {"num_assistant_tokens": 5, "max_ngram_size": 3}


def require(module: str, requirements: str = "requirements.txt") -> Any:
    if find_spec(module.partition(".")[0]) is None:
        raise Unavailable(f"missing: `pip install -r {requirements}`")
    return import_module(module)


class Streamer:
    """Times each token that transformers generates, and hands it on to a streamer of text if there is one."""

    def __init__(self, text: Any = None) -> None:
        self.arrivals = Arrivals()
        self._text, self._past_prompt = text, False

    def put(self, value: Any) -> None:
        if self._past_prompt:
            self.arrivals.add(value.flatten().tolist())
        self._past_prompt = True
        if self._text:
            self._text.put(value)

    def end(self) -> None:
        if self._text:
            self._text.end()


def _generate(model: Any, task: Task, streamer: Streamer) -> None:
    import torch

    ids = torch.tensor([task.prompt_ids], device=model.device)
    options = {"do_sample": False, "repetition_penalty": 1.0} | ({"eos_token_id": None} if task.ignore_eos else {})
    with torch.inference_mode():
        model.generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=task.tokens, streamer=streamer, **options
        )


class Transformers:
    """Runs transformers as its documentation streams a reply: `generate` in a thread, with a TextIteratorStreamer."""

    def __init__(self, folder: Path, device: str, precision: str, threads: int) -> None:
        torch, self._library = require("torch"), require("transformers")
        torch.set_num_threads(threads)
        self._library.utils.logging.disable_progress_bar()
        dtype = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[precision]
        self._tokenizer = self._library.AutoTokenizer.from_pretrained(folder)
        self._model = self._library.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)

    def run(self, task: Task) -> Timing:
        text = self._library.TextIteratorStreamer(self._tokenizer, skip_prompt=True)
        streamer = Streamer(text)

        def write() -> None:
            try:
                _generate(self._model, task, streamer)
            finally:
                text.end()  # or a failure would leave the reader waiting

        thread = threading.Thread(target=write)
        thread.start()
        "".join(text)
        thread.join()
        return streamer.arrivals.timing()


class Optimum:
    def __init__(self, folder: Path, properties: dict[str, str]) -> None:
        use_libraries(install_libraries(Job()))
        # It only picks the token, and its idle threads would spin beside OpenVINO's.
        require("torch").set_num_threads(1)
        config = {"PERFORMANCE_HINT": "LATENCY", "NUM_STREAMS": "1", "CACHE_DIR": ""} | properties
        self._model = require("optimum.intel").OVModelForCausalLM.from_pretrained(folder, ov_config=config)

    def run(self, task: Task) -> Timing:
        streamer = Streamer()
        _generate(self._model, task, streamer)
        return streamer.arrivals.timing()


class GenAI:
    """Runs openvino-genai. `mode` is "paged" or "stateful", its two kinds of attention, or "lookup"."""

    def __init__(self, folder: Path, cache: Path, properties: dict[str, str], mode: str) -> None:
        self._library = genai = require("openvino_genai", "benchmarks/requirements.txt")
        self._lookup = LOOKUP if mode == "lookup" else {}
        scheduler = genai.SchedulerConfig()  # its own settings for latency, but for the prefix cache
        scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = False, 2**31
        options = {
            "paged": {"scheduler_config": scheduler},
            "stateful": {"ATTENTION_BACKEND": "SDPA"},
            "lookup": {"scheduler_config": scheduler, "prompt_lookup": True},
        }[mode]
        with FileLock(cache / f"{folder.name}.lock"):
            linked = _with_tokenizer(folder, cache)
        self._pipeline = genai.LLMPipeline(linked, "CPU", **options, **properties)

    def run(self, task: Task) -> Timing:
        genai, openvino = self._library, import_module("openvino")

        class TokenStreamer(genai.StreamerBase):  # type: ignore[name-defined]
            def write(self, tokens: int | list[int]) -> Any:
                arrivals.add(tokens if isinstance(tokens, list) else [tokens])
                return genai.StreamingStatus.RUNNING

            def end(self) -> None:
                pass

        config = self._pipeline.get_generation_config()
        greedy = {"do_sample": False, "repetition_penalty": 1.0}
        config.update_generation_config(
            max_new_tokens=task.tokens, ignore_eos=task.ignore_eos, **greedy, **self._lookup
        )
        ids = np.array([task.prompt_ids], dtype=np.int64)
        inputs = genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
        streamer, arrivals = TokenStreamer(), Arrivals()
        self._pipeline.generate(inputs, config, streamer)
        return arrivals.timing()


def _with_tokenizer(folder: Path, cache: Path) -> Path:
    """Returns a folder of links to a converted model's files, with the OpenVINO tokenizer that openvino-genai needs."""
    linked = cache / folder.name
    linked.mkdir(parents=True, exist_ok=True)
    for path in folder.iterdir():
        link = linked / path.name
        if link.resolve() != path.resolve():
            link.unlink(missing_ok=True)
            link.symlink_to(path)
    if not (linked / "openvino_detokenizer.xml").exists():
        tokenizer = require("transformers").AutoTokenizer.from_pretrained(folder)
        models = require("openvino_tokenizers").convert_tokenizer(tokenizer, with_detokenizer=True)
        for model, name in zip(models, ("tokenizer", "detokenizer"), strict=True):
            import_module("openvino").save_model(model, linked / f"openvino_{name}.xml")
    return linked
