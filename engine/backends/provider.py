"""What a backend says of itself before any model is open. Subclass `Provider`, and register it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenpace.engine.backends.files import ModelFiles, ReadyModel
from tokenpace.engine.backends.memory import typical_memory, weight_bytes
from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.devices import Device, DeviceTraits
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.machine import available_memory, cpu_name
from tokenpace.engine.core.precision import Precision
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import Target
from tokenpace.engine.presets import RecipePreset

if TYPE_CHECKING:  # NumPy can wait for the first model
    from tokenpace.engine.backends.base import Backend
    from tokenpace.engine.text.tokenizer import Tokenizer

Fetch = Callable[[str], Path]
"""A path within the model → that file on this machine, downloaded if need be."""


@dataclass(frozen=True)
class Preparation:
    """How a model's files become ready to open."""

    downloads: list[str]
    """The model's own large files that it takes. The small ones in `subfolder` and at the top come with them."""
    weights: list[str]
    """The large files that are opened, within the folder that is opened."""
    subfolder: str = ""
    """The part of the model to open, if it is not converted."""
    recipe: dict[str, Any] | None = None
    """All that decides the result of the conversion, as JSON. None if there is no conversion."""
    holds_tokenizer: bool = False
    """The first of the weights has the tokenizer inside, for `Provider.read_tokenizer`, and no small file is needed."""

    @property
    def converts(self) -> bool:
        return self.recipe is not None


@dataclass(frozen=True)
class ConversionJob:
    source: Source
    weights: Path
    """The folder with the model's own files."""
    precision: Precision
    recipe: dict[str, Any]
    workspace: Path
    """An empty folder, which is removed afterwards."""
    trust_remote_code: bool
    run: Callable[..., None]
    """`run(function, **arguments)` calls `function(report, **arguments)` in a child process that can be cancelled.

    The function is a module's own, its arguments are JSON, and `report(text)` shows progress.
    """
    stored: Callable[[Precision], Path | None]
    """This backend's earlier conversion of the model to another precision."""
    check_disk: Callable[[int], None]
    """Refuses, unless that many bytes are free."""
    job: Job
    """For a step in this process: it shows progress, and says when to stop."""


@dataclass(frozen=True)
class Effort:
    """Rough figures for the advisor's plan, on two cores. Seconds are for a billion parameters."""

    prefill_token_s: float = 0.016
    decode_token_s: float = 0.28
    convert_s: float = 70.0
    kept_bytes: int | None = None
    """The disk that a conversion and its caches take, if not just its weights."""
    temporary_bytes: int = 0


class Provider(ABC):
    """Only `name`, `label`, `precisions` and `open` are needed for a backend that runs a model's own files on the CPU.

    Its module is imported whenever a target is read, so it imports its library inside the methods that need it.
    """

    name: str
    """In lower case. Unless `traits` says otherwise, it is also the name of its one device."""
    label: str
    precisions: tuple[Precision, ...]
    libraries: tuple[str, ...] = ()
    """Distributions whose versions are stored with each run."""
    library_bytes = 150 * 10**6
    """What a process takes with Tokenpace and this backend's libraries, before any model."""
    converts = False
    """It runs conversions or exports, and not a model's own weights."""
    export_patterns: tuple[str, ...] = ()
    """The names of the files in a model that was converted elsewhere, as globs."""
    reads_quantised: tuple[str, ...] = ()
    """The `quant_method`s of the quantised checkpoints that it can run or convert."""
    reserved_names = ""
    """A pattern of names that no endpoint may have. Otherwise an endpoint wins over a device of its name."""

    # Devices

    @property
    def device_names(self) -> tuple[str, ...]:
        """As an error message lists them."""
        return (self.name,)

    def traits(self, device: str) -> DeviceTraits | None:
        """None unless it is the name of one of this backend's devices, whether or not this machine has it."""
        if device != self.name:
            return None
        preferred = tuple(precision.name for precision in self.precisions)
        return DeviceTraits(
            device, self.label, self.name, self.precisions, preferred, is_cpu=True, converts=self.converts
        )

    def find_devices(self) -> list[Device]:
        """Those that are missing too, each with the reason."""
        return [Device(self.name, f"{self.label} on {cpu_name()}")]

    def free_memory(self, device: str) -> int:
        """Asked only of a device with memory of its own."""
        return available_memory()

    def release_memory(self, device: str) -> None:
        """After an unload from a device with memory of its own."""
        return None

    def problems(self) -> list[str]:
        """For `tokenpace doctor`, each with its way out."""
        return []

    def describe_kernel(self) -> str | None:
        """Tells `tokenpace doctor` whose matrix products run, if the backend has a choice."""
        return None

    def installation(self) -> str | None:
        """For a backend that is optional and missing: what it is for, and what `install` will take."""
        return None

    def install(self, job: Job) -> None:
        raise InputError(f"{self.label} has nothing to install.")

    # A model, before it is downloaded

    def find_source(self, name: str) -> Source | None:
        """A model on this machine that only this backend can read, if the name means one."""
        return None

    def stored_elsewhere(self) -> list[str]:
        """Names for `find_source` of what other programs have stored."""
        return []

    def describe_repository(self, files: Collection[str], info: Any) -> tuple[dict[str, Any], int | None] | None:
        """A config and a parameter count for a Hub model that has only this backend's files, from its `ModelInfo`."""
        return None

    def offered(self, source: Source, device: Device) -> Sequence[Precision]:
        """Those to list for a model, whether or not it can run so."""
        return device.traits.precisions

    def follow_recipe(self, precision: Precision, recipe: RecipePreset) -> Precision:
        """The precision with its recipe changed as the preset says. Asked only of a device that takes recipes."""
        raise NotImplementedError

    def find_exports(self, files: Collection[str], fetch: Fetch) -> dict[str, str]:
        """Precision → where the model holds it in this backend's own format."""
        return {}

    def count_export_parameters(self, files: Collection[str], place: str, fetch: Fetch) -> int | None:
        return None

    def has_export(self, source: Source, precision: str) -> bool:
        return False

    def why_not(self, source: Source, device: Device, precision: Precision) -> str | None:
        """Why the model's own weights cannot run so, in words that follow a colon."""
        return device.missing_precisions.get(precision.name)

    def weight_bytes(self, source: Source, precision: Precision) -> int | None:
        return weight_bytes(source, precision)

    def memory_needed(self, source: Source, precision: Precision) -> int | None:
        return typical_memory(source, precision, self.weight_bytes(source, precision))

    def effort(self, source: Source, device: str, precision: Precision) -> Effort:
        return Effort()

    # Its files

    def preparation(self, source: Source, precision: Precision) -> Preparation:
        return Preparation(source.weight_files, source.weight_files)

    def convert(self, job: ConversionJob) -> Path:
        """Builds a folder inside the workspace that holds the preparation's `weights`."""
        raise NotImplementedError

    def read_tokenizer(self, file: Path) -> "Tokenizer | None":
        return None

    def kernel(self, job: Job, target: Target, wait: bool = True) -> str | None:
        """Names the kernel, compiled on this machine, that the target will run with. None means the runtime's own.

        Without `wait`, a kernel that is still being compiled is left out, so a later call can give another answer.
        """
        return None

    def import_library(self) -> None:
        """Called before `open`, so that the library's memory is not counted as the model's."""
        return None

    @abstractmethod
    def open(self, files: ModelFiles) -> "Backend": ...

    def write_script(self, ready: ReadyModel, fallback_template: str | None) -> str | None:
        """A short Python program that runs the model without Tokenpace."""
        return None
