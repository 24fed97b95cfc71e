"""A model in memory, with all that is needed to turn requests into replies."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenpace.engine.backends.base import Backend, ModelFiles
from tokenpace.engine.errors import InputError, ModelError, TokenpaceError, brief
from tokenpace.engine.files import read_json
from tokenpace.engine.machine import process_memory, release_freed_memory
from tokenpace.engine.models.library import ReadyModel
from tokenpace.engine.models.store import MANIFEST
from tokenpace.engine.settings import Settings
from tokenpace.engine.slots import Slots
from tokenpace.engine.speculation.costs import GuessCost
from tokenpace.engine.target import Target
from tokenpace.engine.text.prompt import PromptBuilder
from tokenpace.engine.text.tokenizer import Tokenizer, load_saved_tokenizer, load_tokenizer


@dataclass(eq=False)
class LoadedModel:
    target: Target
    revision: str
    backend: Backend
    tokenizer: Tokenizer
    generation_config: dict[str, Any]
    context_length: int | None
    disk_bytes: int
    growth_bytes: int | None
    """What loading, and then the first run, added to the process."""
    memory_bytes: int | None = None
    """The estimate that the budget counts."""
    cold: bool = True

    def __post_init__(self) -> None:
        self.slots = Slots(self.backend)
        self.guess_cost = GuessCost(self.backend.guess_cost)
        self._before_first_run: int | None = None

    def begin_run(self) -> bool:
        """Whether it is the first."""
        cold, self.cold = self.cold, False
        if cold:
            self._before_first_run = process_memory()
        return cold

    def end_first_run(self, peak_bytes: int | None) -> None:
        """None if other work ran too, whose memory would be taken for the model's."""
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
        """The tokenizer as llguidance needs it."""
        from llguidance import LLTokenizer

        try:
            described, ends = self.tokenizer.as_json(), self._special_ids("eos_token")
            if described is None or not ends:
                raise ValueError("it has no tokenizer.json, or no end token")
            return LLTokenizer(described, eos_token=list(dict.fromkeys(ends)), slices=LLTokenizer.json_slices())
        except ValueError as error:
            raise InputError(f"A JSON schema cannot be used with this model's tokenizer ({brief(error)}).") from None

    def measured_memory(self) -> int | None:
        """Known only after the first run, which is when mapped weights are read in."""
        if self.backend.device_memory_bytes is not None:
            return self.backend.device_memory_bytes
        return self.growth_bytes if not self.cold and (self.growth_bytes or 0) > 0 else None

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """Around a use that is not a run: failures are explained, and early growth is counted."""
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

    def prompt_builder(self) -> PromptBuilder:
        starts = self._special_ids("bos_token") + self._special_ids("eos_token")
        return PromptBuilder(self.tokenizer, self.context_length, starts[0] if starts else None)

    def _special_ids(self, name: str) -> list[int]:
        configured = self.generation_config.get(f"{name}_id")
        ids = [*(configured if isinstance(configured, list) else [configured]), self.tokenizer.named_id(name)]
        return [token for token in ids if isinstance(token, int) and token >= 0]


@dataclass(frozen=True)
class Turn:
    """The use of a loaded model, and what it took to get it."""

    model: LoadedModel
    load_s: float
    queue_s: float
    draft: LoadedModel | None = None

    @property
    def models(self) -> list[LoadedModel]:
        return [self.model, self.draft] if self.draft else [self.model]


def read_tokenizer(folder: Path, trust_remote_code: bool) -> Tokenizer:
    with _explained(f"The tokenizer in {folder}"):
        return (load_saved_tokenizer if (folder / MANIFEST).is_file() else load_tokenizer)(folder, trust_remote_code)


def load_model(ready: ReadyModel) -> LoadedModel:
    files, source = ready.files, ready.source
    tokenizer = read_tokenizer(ready.tokenizer_folder, files.trust_remote_code)
    with _explained(str(files.target)):
        open_backend = _backend_class(files.target)
        release_freed_memory()
        before = process_memory()
        backend = open_backend(files)
    if files.threads:  # so that the run can be repeated with them
        details = {**backend.runtime.details, "threads_asked": files.threads}
        backend.runtime = backend.runtime.model_copy(update={"details": details})
    release_freed_memory()
    generation_config = (
        read_json(files.folder / "generation_config.json")
        or read_json(ready.tokenizer_folder / "generation_config.json")
        or source.text_config
    )
    return LoadedModel(
        files.target,
        source.revision,
        backend,
        tokenizer,
        generation_config,
        source.context_length,
        ready.disk_bytes,
        process_memory() - before,
    )


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except TokenpaceError:
        raise
    except Exception as error:
        raise explain_load_failure(name, error) from None


def explain_load_failure(name: str, error: Exception) -> TokenpaceError:
    text = str(error)
    if "trust_remote_code" in text:
        return InputError(f"{name} runs Python code of its own. If you trust it, start with --trust-remote-code.")
    if "weights_only" in text:  # torch's own message advises turning the protection off
        return ModelError(
            f"{name} has a .bin file that is damaged or holds more than weights, and could run code. "
            "Use a copy in safetensors."
        )
    if isinstance(error, MemoryError) or "out of memory" in text.lower():
        return ModelError(f"There is too little memory to load {name}. Unload a model or lower the precision.")
    return ModelError(f"{name} could not be loaded ({brief(error)}). Check its files, or try another device.")


def import_backend(target: Target) -> None:
    with _explained(str(target)):
        _backend_class(target)


def _backend_class(target: Target) -> Callable[[ModelFiles], Backend]:
    if target.device_kind == "openvino":
        from tokenpace.engine.backends.openvino import open_backend
    else:
        from tokenpace.engine.backends.pytorch import open_backend
    return open_backend
