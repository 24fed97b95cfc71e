"""Makes the contenders for one model, and the prompts that they share."""

import argparse
import itertools
import tomllib
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from pathlib import Path
from typing import Any, Self

import psutil

from benchmarks.peers.libraries import GenAI, Optimum, Transformers
from benchmarks.peers.llama import LOOKUPS, Llama
from benchmarks.peers.ours import Tokenpace
from benchmarks.peers.process import Contender
from benchmarks.peers.task import Task
from tokenpace import Engine, Request, Target
from tokenpace.engine.backends.llamacpp.sources import CONVERTED_FILE
from tokenpace.engine.core.errors import NotInstalled
from tokenpace.engine.core.stream import Job
from tokenpace.engine.models.library import ModelLibrary
from tokenpace.engine.models.loading import read_tokenizer
from tokenpace.engine.text.prompt import PromptBuilder

_CROWDED_PERCENT = 60


class Lineup:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        with Engine() as engine:
            self._library = ModelLibrary(engine.home, trust_remote_code=False)
            self.presets = engine.presets.load()
        self._source = self._library.find(self.presets.model(options.model).model)
        self._weights = self.folder("cpu/fp32")
        self._tokenizer = read_tokenizer(self._weights, trust_remote_code=False)
        self._contenders: dict[str, Contender] = {}

    def folder(self, placement: str) -> Path:
        """Returns the model's folder for a device and precision, after downloading and converting it if need be."""
        target = Target.parse(f"{self._source.name}@{placement}")
        return self._library.prepare(Job(), self._source, target, None).files.folder

    def task(self, *turns: str, tokens: int | None = None, ignore_eos: bool = True, system: str = "") -> Task:
        roles = itertools.cycle(("user", "assistant"))
        messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
        messages[:0] = [{"role": "system", "content": system}] if system else []
        builder = PromptBuilder(self._tokenizer, None, None)
        prompt = builder.build(Request(messages=messages), self._tokenizer.chat_template, 0)
        return Task(messages, prompt.ids, tokens or self.options.tokens, ignore_eos)

    def prose(self, prompt_tokens: int) -> str:
        """Returns a text that makes a prompt of this many tokens."""
        texts = tomllib.loads(
            resources.files("tokenpace.presets").joinpath("texts/quality.toml").read_text(encoding="utf-8")
        )
        text = "\n".join(texts.values())
        lengths = range(len(text))
        return text[: bisect_left(lengths, prompt_tokens, lo=1, key=lambda n: len(self.task(text[:n]).prompt_ids))]

    def ours(
        self, placement: str, build: type[Tokenpace] = Tokenpace, kernels: bool = True, copy: int = 0
    ) -> Contender:
        """Returns Tokenpace on a device and precision. Another `copy` number gives another process."""
        threads = None if placement.startswith("cuda") else self.options.threads
        return self._get(build, f"{self._source.name}@{placement}", threads, kernels, copy=copy)

    def transformers(self, device: str, precision: str) -> Contender:
        return self._get(Transformers, self._weights, device, precision, self.options.threads)

    def optimum(self, precision: str) -> Contender:
        return self._get(Optimum, self.folder(f"openvino/{precision}"), self._properties())

    def genais(self, precision: str) -> dict[str, Contender]:
        return {f"openvino-genai, {mode}": self.genai(precision, mode) for mode in ("paged", "stateful")}

    def genai(self, precision: str, mode: str) -> Contender:
        return self._get(GenAI, self.folder(f"openvino/{precision}"), self.options.cache, self._properties(), mode)

    def llamas(self, precision: str, slots: int = 1) -> dict[str, Contender]:
        return {
            f"llama-server, {precision}, flash attention {flash}": self._llama(precision, flash, slots, None)
            for flash in self.options.flash_attention
        }

    def llama_lookups(self, precision: str) -> dict[str, Contender]:
        return {f"llama-server, {precision}, {name} lookup": self._llama(precision, "on", 1, name) for name in LOOKUPS}

    def _llama(self, precision: str, flash_attention: str, slots: int, lookup: str | None) -> Contender:
        try:
            file = self.folder(f"llamacpp/{precision}") / CONVERTED_FILE
        except NotInstalled:
            file = None
        return self._get(Llama, file, self.options.llama, self.options.threads, flash_attention, slots, lookup)

    def start(self, contenders: dict[str, Contender]) -> dict[str, Contender]:
        """Starts the contenders side by side, since loading is not timed, and returns them."""
        if (
            psutil.virtual_memory().percent > _CROWDED_PERCENT
        ):  # Those that are closed start again when they are called.
            for idle in set(self._contenders.values()) - set(contenders.values()):
                idle.close()
        pool = ThreadPoolExecutor(self.options.threads)
        try:
            list(pool.map(Contender.start, contenders.values()))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return contenders

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for contender in self._contenders.values():
            contender.close()

    def _properties(self) -> dict[str, str]:
        return {"INFERENCE_NUM_THREADS": str(self.options.threads), **dict(self.options.openvino)}

    def _get(self, build: Callable[..., Any], *arguments: Any, copy: int = 0) -> Contender:
        return self._contenders.setdefault(repr((build, arguments, copy)), Contender(build, *arguments))
