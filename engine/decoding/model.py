"""A loaded model: its backend, tokenizer and caches, and its measured memory and cost of speculation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from tokenpace.engine.backends.architectures import is_multimodal
from tokenpace.engine.backends.provider import ReadyModel
from tokenpace.engine.core.errors import InputError, ModelError, TokenpaceError, brief
from tokenpace.engine.core.files import read_json
from tokenpace.engine.core.images import Image
from tokenpace.engine.core.machine import process_memory, release_freed_memory
from tokenpace.engine.core.settings import Settings
from tokenpace.engine.decoding.images import ImageCache
from tokenpace.engine.decoding.lookup import EarlierReplies
from tokenpace.engine.decoding.prefix_cache import PrefixCache
from tokenpace.engine.models.loading import import_backend, open_backend, read_tokenizer
from tokenpace.engine.text.image_tokens import ImageSpan
from tokenpace.engine.text.prompt import PromptBuilder

_LEARNING_RATE = 0.1
# A proposal's cost drifts back to the expected one. Otherwise noise could stop all speculation for good.
_FORGETTING_RATE = 0.002


class ProposalCost:
    """Measures the time that each speculative token adds to a step, as a share of a step without any."""

    def __init__(self, expected: float) -> None:
        self.expected = expected
        """The backend's fixed estimate. A seeded reply uses it instead of `share`, so that its steps always repeat."""
        self.share = expected
        self._plain_s: float | None = None

    def observe(self, proposals: int, seconds: float) -> None:
        if not proposals:
            # One slow step, such as a cold one, must not make proposals look free for long.
            self._plain_s = seconds if self._plain_s is None else min(seconds, 1.05 * self._plain_s)
            self.share += _FORGETTING_RATE * (self.expected - self.share)
        elif self._plain_s:
            measured = min(max((seconds / self._plain_s - 1) / proposals, 0.02), 1.5)
            self.share += _LEARNING_RATE * (measured - self.share)


class LoadedModel:
    def __init__(self, ready: ReadyModel, memory_bytes: int | None) -> None:
        """Reads a model into memory. `memory_bytes` is the estimate of its size that the memory budget counts."""
        files, source = ready.files, ready.source
        self.target, self.revision = files.target, source.revision
        self.memory_bytes, self.disk_bytes = memory_bytes, ready.disk_bytes
        self.tokenizer = tokenizer = read_tokenizer(ready.tokenizer_folder, files.trust_remote_code)
        import_backend(files.target)  # first, so that the library's memory is not counted as the model's
        release_freed_memory()
        before = process_memory()
        self.backend = backend = open_backend(files)
        release_freed_memory()
        self.growth_bytes: int | None = process_memory() - before
        """How much the process grew during the load and the first run, or None if other work ran meanwhile."""
        if files.threads:  # so that the run can be repeated with the same thread count
            details = {**backend.runtime.details, "threads_asked": files.threads}
            backend.runtime = backend.runtime.model_copy(update={"details": details})
        self.generation_config: dict[str, Any] = (
            tokenizer.generation_config
            or read_json(files.folder / "generation_config.json")
            or read_json(ready.tokenizer_folder / "generation_config.json")
            or source.text_config
        )
        self.context_length = tokenizer.generation_config.get("max_position_embeddings") or source.context_length
        self.kv_token_bytes = source.kv_cache_bytes(files.precision, 1)
        """An estimate of the KV cache that one token takes."""
        self.cold = True
        self.served_at: float | None = None
        """When anything other than a study last asked for the model."""
        self.images = ImageCache(ready, tokenizer, backend.takes_images)
        self.prefix_cache = PrefixCache(backend)
        self.proposal_cost = ProposalCost(backend.proposal_cost)
        self.earlier_replies = EarlierReplies(partial(tokenizer.encode, add_special_tokens=False))
        self._multimodal = is_multimodal(source.config)
        self._before_first_run: int | None = None

    def begin_run(self) -> bool:
        """Notes that a run begins, and returns whether it is the model's first."""
        cold, self.cold = self.cold, False
        if cold:
            self._before_first_run = process_memory()
        return cold

    def end_first_run(self, peak_bytes: int | None) -> None:
        """Adds the first run's growth to the model's memory. `peak_bytes` is None if other work ran meanwhile."""
        before, self._before_first_run = self._before_first_run, None
        if before is not None and self.growth_bytes is not None:
            self.growth_bytes = None if peak_bytes is None else self.growth_bytes + peak_bytes - before

    def check_draft(self, draft: "LoadedModel") -> None:
        if not draft.backend.rewinds:
            raise InputError(f"{draft.target} cannot be a draft, as its state cannot be rewound. Choose another.")
        if draft._vocabulary_hash != self._vocabulary_hash:
            raise InputError(f"The draft {draft.target} has another vocabulary. Choose a model of the same family.")

    @cached_property
    def _vocabulary_hash(self) -> int:
        return hash(frozenset(self.tokenizer.vocabulary().items()))

    @cached_property
    def grammar_vocabulary(self) -> Any:
        """The tokenizer in the form that llguidance needs."""
        from llguidance import LLTokenizer

        try:
            described, ends = self.tokenizer.for_grammar(), self._special_ids("eos_token")
            if described is None or not ends:
                raise ValueError("it has no tokenizer.json, or no end token")
            return LLTokenizer(described, eos_token=list(dict.fromkeys(ends)), slices=LLTokenizer.json_slices())
        except ValueError as error:
            raise InputError(f"A JSON schema cannot be used with this model's tokenizer ({brief(error)}).") from None

    def measured_memory(self) -> int | None:
        """Returns the model's memory, or None. On the CPU it is known only once a run has paged the weights in."""
        if self.backend.device_memory_bytes is not None:
            return self.backend.device_memory_bytes
        return self.growth_bytes if not self.cold and (self.growth_bytes or 0) > 0 else None

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """Turns a failure in this block into a ModelError, and counts the memory that a cold model gains in it."""
        before = process_memory()
        try:
            yield
        except (TokenpaceError, OSError):
            raise
        except Exception as error:
            raise ModelError(f"{self.target} failed: {brief(error)}") from None
        finally:
            if self.cold and self.growth_bytes is not None:
                release_freed_memory()
                self.growth_bytes += process_memory() - before

    def end_tokens(self, settings: Settings) -> frozenset[int]:
        if settings.ignore_eos:
            return frozenset()
        if settings.eos_token is not None:
            return frozenset({settings.eos_token})
        return frozenset(self._special_ids("eos_token"))

    def locate_images(self, ids: Sequence[int], images: Sequence[Image]) -> tuple[ImageSpan, ...]:
        return self.images.for_request(None).locate(ids, images) if images else ()

    def prompt_builder(self, reuse_key: str | None = None, with_images: bool = False) -> PromptBuilder:
        starts = self._special_ids("bos_token") + self._special_ids("eos_token")
        images = self.images.for_request(reuse_key) if with_images else None
        return PromptBuilder(self.tokenizer, self.context_length, next(iter(starts), None), self._multimodal, images)

    def _special_ids(self, name: str) -> list[int]:
        configured = self.generation_config.get(f"{name}_id")
        ids = [*(configured if isinstance(configured, list) else [configured]), self.tokenizer.named_id(name)]
        return [token for token in ids if isinstance(token, int) and token >= 0]


@dataclass(frozen=True)
class Lease:
    """A loaded model and its draft, lent to running work, with the time spent loading and queueing."""

    model: LoadedModel
    load_s: float
    queue_s: float
    draft: LoadedModel | None = None
    kv_tokens: int | None = None
    """The longest sequence whose KV cache fits in the device's memory, or None if that is not limited."""

    @property
    def models(self) -> list[LoadedModel]:
        return [self.model, self.draft] if self.draft else [self.model]
