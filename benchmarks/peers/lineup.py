"""The contenders for one model, and the prompts that they share."""

import argparse
import itertools
import tomllib
from bisect import bisect_left
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from pathlib import Path
from typing import Any

from benchmarks.peers.caller import Earlier
from benchmarks.peers.libraries import GenAI, Optimum, Transformers
from benchmarks.peers.llama import KINDS, LOOKUPS, Llama
from benchmarks.peers.ours import Tokenpace
from benchmarks.peers.process import Contender
from benchmarks.peers.task import Task
from tokenpace import Engine, Request, Target
from tokenpace.engine.backends.llamacpp.precisions import WRITTEN
from tokenpace.engine.backends.llamacpp.sources import CONVERTED_FILE
from tokenpace.engine.core.errors import NotInstalled
from tokenpace.engine.core.stream import Job
from tokenpace.engine.models.library import ModelLibrary
from tokenpace.engine.models.loading import read_tokenizer
from tokenpace.engine.text.prompt import PromptBuilder


class Lineup:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        with Engine() as engine:
            self._library = ModelLibrary(engine.home, trust_remote_code=False)
            self._home = engine.home
            self.presets = engine.presets.load()
        self._source = self._library.find(self.presets.model(options.model).model)
        self.parameters = self._source.parameters or 0
        self._weights = self.folder("cpu/fp32")
        self._tokenizer = read_tokenizer(self._weights, trust_remote_code=False)
        self._contenders: dict[str, Contender] = {}

    def folder(self, placement: str) -> Path:
        """Downloads and converts, if need be."""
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
        """Text that makes a prompt of this length."""
        texts = tomllib.loads(
            resources.files("tokenpace.presets").joinpath("texts/quality.toml").read_text(encoding="utf-8")
        )
        text = "\n".join(texts.values())
        lengths = range(len(text))
        return text[: bisect_left(lengths, prompt_tokens, lo=1, key=lambda n: len(self.task(text[:n]).prompt_ids))]

    def ours(self, placement: str, build: type[Tokenpace] = Tokenpace, copy: int = 0) -> Contender:
        threads = None if placement.startswith("cuda") else self.options.threads
        return self._get(build, f"{self._source.name}@{placement}", threads, copy=copy)

    def earlier(self, placement: str) -> Contender:
        options, target = self.options, f"{self._source.name}@{placement}"
        return self._get(Earlier, options.before, self._home, options.cache / "before", target, options.threads)

    def transformers(self, device: str, precision: str) -> Contender:
        return self._get(Transformers, self._weights, device, precision, self.options.threads)

    def openvino_peers(self, precision: str) -> dict[str, Contender]:
        optimum = self._get(Optimum, self.folder(f"openvino/{precision}"), self._properties())
        modes = {f"openvino-genai, {mode}": self.genai(precision, mode) for mode in ("paged", "stateful")}
        return {"optimum-intel": optimum, **modes}

    def genai(self, precision: str, mode: str) -> Contender:
        return self._get(GenAI, self.folder(f"openvino/{precision}"), self.options.cache, self._properties(), mode)

    def llamas(self, precision: str) -> dict[str, Contender]:
        """For one of llama.cpp's precisions, or its nearest to int8 or int4."""
        return {
            f"llama.cpp, {KINDS.get(precision, precision).upper()}, flash attention {flash}": llama
            for flash in ("on", "off")
            if (llama := self._llama(precision, flash))
        }

    def llama_lookups(self, precision: str) -> dict[str, Contender]:
        return {
            f"llama.cpp's lookup, {lookup}": llama
            for lookup in LOOKUPS
            if (llama := self._llama(precision, "on", lookup))
        }

    def _llama(self, precision: str, flash_attention: str, lookup: str | None = None) -> Contender | None:
        kind, options = KINDS.get(precision, precision), self.options
        if kind not in (written.name for written in WRITTEN):
            return None
        try:
            file = self.folder(f"llamacpp/{kind}") / CONVERTED_FILE
        except NotInstalled:
            file = None
        return self._get(Llama, file, options.llama, options.threads, flash_attention, lookup)

    def start(self, contenders: Iterable[Contender]) -> None:
        """Loading is not timed, so they load side by side."""
        pool = ThreadPoolExecutor(self.options.threads)
        try:
            list(pool.map(Contender.start, contenders))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def close(self, contenders: Iterable[Contender] | None = None) -> None:
        """Frees their memory; or everyone's. One that is called again starts again."""
        for contender in self._contenders.values() if contenders is None else contenders:
            contender.close()

    def _properties(self) -> dict[str, str]:
        return {"INFERENCE_NUM_THREADS": str(self.options.threads), **dict(self.options.openvino)}

    def _get(self, build: Callable[..., Any], *arguments: Any, copy: int = 0) -> Contender:
        return self._contenders.setdefault(repr((build, arguments, copy)), Contender(build, *arguments))
