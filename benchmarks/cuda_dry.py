"""Drives the real CUDA code on torch's meta device, where tensors have shapes and no data, and counts what it does.

The engine, the scheduler, the backend and torch.compile's tracing are real. Only the GPU is pretended: the weights are
on the meta device, torch.cuda describes a GPU, and each traced graph runs as it is, with no code generated.
"""

import contextlib
import functools
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tokenpace import Delta, Engine, Finished, Refused, Request, Settings
from tokenpace.engine.backends.pytorch import model as opening
from tokenpace.engine.backends.pytorch.provider import PyTorchProvider
from tokenpace.engine.backends.source import TYPICAL_CONTEXT_TOKENS
from tokenpace.engine.core.devices import Device
from tokenpace.engine.core.policy import GENERATE
from tokenpace.engine.models import folders

GPU_BYTES = 80 * 10**9
LONE_PROMPTS = (20, 100, 500, 600, 2_040, 2_100, 300, 4_200, 50, 8_300, 16_400)
"""Each is answered alone. Some are just past a size at which the pool doubles, which is the worst case for memory."""
LONG_CHAT, SHORT_CHAT, SHORT_CHATS = 16_000, 200, 31
LIMITS = {"recompilations": 0, "kv_read_over_live": 2.0, "peak_over_estimate": 1.05}
_ATTENTION = (torch.ops.aten.scaled_dot_product_attention.default, torch.ops.aten._flash_attention_forward.default)


class Meter(TorchDispatchMode):
    """Counts the bytes that operations on the meta device allocate, and those that attention reads."""

    def __init__(self) -> None:
        super().__init__()
        self.allocated = self.peak = self.kv_read = 0
        self._storages: weakref.WeakSet[Any] = weakref.WeakSet()
        self._results: dict[object, tuple[Any, ...]] = {}

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        leaves = _leaves((*arguments, *options.values()))
        if not any(map(_is_meta, leaves)):
            return operation(*arguments, **options)
        if any(
            isinstance(each, torch.device) and each.type == "cpu" for each in leaves
        ):  # logits, on their way to the sampler
            return torch.zeros(arguments[0].shape, dtype=arguments[0].dtype)
        if operation in _ATTENTION:
            self.kv_read += arguments[1].nbytes + arguments[2].nbytes
        if operation is _ATTENTION[0]:  # the meta device would make the scores, which a fused kernel never does
            result = torch.empty_like(arguments[0])
        else:
            result = self._run(operation, arguments, options, leaves)
        self.track(result)
        return result

    def track(self, tensors: Any) -> None:
        for storage in (each.untyped_storage() for each in _leaves([tensors]) if _is_meta(each)):
            if storage not in self._storages:
                self._storages.add(storage)
                self.allocated += storage.nbytes()
                self.peak = max(self.peak, self.allocated)
                weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, size: int) -> None:
        self.allocated -= size

    def _run(self, operation: Any, arguments: Any, options: Any, leaves: list[Any]) -> Any:
        """Remembers each result's shape, since the meta device is slow to work it out and all layers are alike."""
        if any(result.alias_info for result in operation._schema.returns):
            return operation(*arguments, **options)
        key = operation, *((x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x for x in leaves)
        if known := self._results.get(key):
            return torch.empty_strided(known[0], known[1], dtype=known[2], device="meta")
        result = operation(*arguments, **options)
        if torch.is_tensor(result) and not any(result is each for each in leaves):
            self._results[key] = result.shape, result.stride(), result.dtype
        return result


def _leaves(values: Any) -> list[Any]:
    return [leaf for value in values for leaf in (value if isinstance(value, list | tuple) else [value])]


def _is_meta(value: Any) -> bool:
    return (
        value == torch.device("meta") if isinstance(value, torch.device) else torch.is_tensor(value) and value.is_meta
    )


class PretendGpu:
    """Stands in for a GPU while the engine runs, and keeps the worst of what it sees."""

    def __init__(self, config: Any, capability: tuple[int, int]) -> None:
        self.meter, self.config, self.capability = Meter(), config, capability
        self.compilations = self.steps = self.widest_step = self.weights = 0
        self.kv_read_over_live = self.pool_over_estimate = self.all_over_estimate = 0.0
        self.token_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        self.backend: Any = None
        self._allowed = 0

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(self.config, dtype=torch.float16).eval()
        self.meter.track([*model.parameters(), *model.buffers()])
        self.weights = self.meter.allocated
        real_compile, real_open = torch.compile, opening.open_backend
        cuda: dict[str, Any] = {"get_device_name": "A pretended GPU", "get_device_capability": self.capability}
        cuda |= {"max_memory_allocated": 0, "reset_peak_memory_stats": None, "empty_cache": None}

        def compile_(function: Any, *, mode: str, **options: Any) -> Callable[..., Any]:
            return _disable_current_modes()(real_compile(function, backend=self._traced, **options))

        def open_backend(files: Any) -> Any:
            with self.meter:
                backend = real_open(files)
            for name in ("step", "copy", "release", "prepare"):  # the meter is on for one thread at a time
                setattr(backend, name, self._metered(getattr(backend, name)))
            self.backend = backend
            return backend

        with (
            mock.patch.multiple(torch.cuda, **{name: mock.Mock(return_value=value) for name, value in cuda.items()}),
            mock.patch.object(torch.backends.cuda, "is_flash_attention_available", lambda: True),
            mock.patch.object(torch, "compile", compile_),
            mock.patch.multiple(opening, load_model=lambda files: model, open_backend=open_backend),
            mock.patch.object(folders, "count_parameters", lambda *_: model.num_parameters()),
            mock.patch.multiple(
                PyTorchProvider,
                find_devices=lambda _: [Device("cuda:0", "A pretended GPU", memory_bytes=GPU_BYTES)],
                free_memory=lambda *_: GPU_BYTES - self.meter.allocated,
            ),
        ):
            yield

    def watch(self, kv_cache_allowance: Callable[[], int], model_estimate: int) -> None:
        """From now on, compares each step with the live KV state, and with the memory that the scheduler allows."""
        meter, step, rebuild_pool = self.meter, self.backend.step, self.backend._rebuild_pool

        def watched_step(feeds: Any) -> Any:
            self._allowed = max(self._allowed, kv_cache_allowance())  # a pool keeps its size after its work has ended
            meter.kv_read, self.steps, self.widest_step = 0, self.steps + 1, max(self.widest_step, len(feeds))
            logits = step(feeds)
            live = self.token_bytes * sum(feed.end for feed in feeds)
            self.kv_read_over_live = max(self.kv_read_over_live, meter.kv_read / live)
            self.all_over_estimate = max(self.all_over_estimate, meter.peak / (model_estimate + self._allowed))
            return logits

        def watched_rebuild(*arguments: Any) -> None:
            before, meter.peak = meter.peak, meter.allocated
            rebuild_pool(*arguments)
            allowed = self._allowed + TYPICAL_CONTEXT_TOKENS * self.token_bytes  # which is in the model's estimate
            self.pool_over_estimate = max(self.pool_over_estimate, (meter.peak - self.weights) / allowed)
            meter.peak = max(before, meter.peak)

        self.backend.step, self.backend._rebuild_pool = watched_step, watched_rebuild

    def _traced(self, graph: Any, inputs: Any) -> Callable[..., Any]:
        self.compilations += 1
        return self._metered(graph.forward)

    def _metered(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def metered(*arguments: Any) -> Any:
            with _disable_current_modes(), self.meter:
                return function(*arguments)

        return metered


def count(config: Any, save_tokenizer: Callable[[Path, int], None], capability: tuple[int, int]) -> dict[str, Any]:
    """Answers some prompts alone, and then many short chats beside a long one. Returns the counters."""
    gpu = PretendGpu(config, capability)
    with tempfile.TemporaryDirectory(prefix="tokenpace-") as scratch, gpu.installed():
        config.save_pretrained(folder := Path(scratch, "model"))
        save_file({"nothing": torch.zeros(1)}, folder / "model.safetensors")
        save_tokenizer(folder, config.vocab_size)
        target = f"{folder}@cuda/fp16"

        def request(prompt_tokens: int, reply_tokens: int, word: int) -> Request:
            settings = Settings(temperature=0, max_tokens=reply_tokens, ignore_eos=True, speculate=False)
            return Request(target=target, prompt="", raw=True, prompt_ids=[word] * prompt_tokens, settings=settings)

        with Engine(Path(scratch, "home")) as engine:
            list(engine.models.load(target))
            at_load, (scheduler,) = gpu.compilations, engine._local._schedulers.values()
            gpu.watch(scheduler.kv_cache_allowance, engine.models.loaded()[0].memory_bytes or 0)
            events: list[Any] = []
            for word, tokens in enumerate(LONE_PROMPTS):
                events += engine.stream(request(tokens, 12, word).model_copy(update={"reuse_key": None}))
            long = engine.stream(request(LONG_CHAT, 256, 100))
            next(event for event in long if isinstance(event, Delta))
            events += engine.stream_batch([request(SHORT_CHAT, 80, n) for n in range(SHORT_CHATS)], policy=GENERATE)
            long.cancel()
            events += long
    runs = [event.run for event in events if isinstance(event, Finished)]
    failures = [str(event.error) for event in events if isinstance(event, Refused)] + [r.error for r in runs if r.error]
    if failures or not (runs[-1].runtime.details.get("compiled") and gpu.kv_read_over_live):
        raise SystemExit(f"The dry run did not run as a GPU would: {failures or runs[-1].warnings}")
    return {
        "recompilations": gpu.compilations - at_load,
        "kv_read_over_live": round(gpu.kv_read_over_live, 3),
        "peak_over_estimate": round(max(gpu.all_over_estimate, gpu.pool_over_estimate), 3),
        "compilations_at_load": at_load,
        "kv_pool_peak_over_estimate": round(gpu.pool_over_estimate, 3),
        "total_peak_over_estimate": round(gpu.all_over_estimate, 3),
        "peak_bytes": gpu.meter.peak,
        "attention": runs[-1].runtime.details["attention"],
        "requests": len(runs),
        "steps": gpu.steps,
        "most_sequences_in_a_step": gpu.widest_step,
    }
