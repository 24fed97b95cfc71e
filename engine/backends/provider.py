"""A `Provider` describes a backend before any model is open: its devices, precisions, estimates and conversions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.devices import Device, DeviceTraits
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.machine import available_memory, cpu_name
from tokenpace.engine.core.precision import Precision
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import Target
from tokenpace.engine.presets import RecipePreset

if TYPE_CHECKING:  # so that NumPy is not imported until a model is loaded
    from tokenpace.engine.backends.base import Backend
    from tokenpace.engine.text.tokenizer import Tokenizer

Fetch = Callable[[str], Path]
"""Takes a path within the model, and returns that file on this machine, after downloading it if need be."""
RECIPE_FILE = "recipe.json"
"""This file in a conversion's folder holds the quantisation options that were really used, which each run shows."""


@dataclass(frozen=True)
class ModelFiles:
    """Holds what a backend needs to open a model whose files are on disk."""

    target: Target
    folder: Path
    compile_cache: Path
    trust_remote_code: bool
    rope_switch: int | None = None
    threads: int | None = None
    weights: tuple[str, ...] = ()
    """The names of the weight files to open, within the folder."""
    kernel: str | None = None
    """The kernel to run the model with, as `Provider.kernel` named it. If this is None, the runtime uses its own."""

    @property
    def precision(self) -> Precision:
        return precision_of(self.target)


@dataclass(frozen=True)
class ReadyModel:
    """Describes a model whose weights and tokenizer are on disk, and ready to load."""

    source: Source
    files: ModelFiles
    tokenizer_folder: Path
    """The folder that holds the tokenizer, or the GGUF file that has it inside."""
    disk_bytes: int
    warnings: tuple[str, ...] = ()


def precision_of(target: Target) -> Precision:
    """Returns the precision of a target whose device and precision have been chosen, or refuses an unknown one."""
    if precision := target.precision_record:
        return precision
    names = ", ".join(precision.name for precision in target.traits.precisions)
    raise InputError(f"{target.device} has no precision {target.precision!r}. Use one of {names}.")


@dataclass(frozen=True)
class Preparation:
    """Says which of a model's files to download, and whether to convert them, before the model can be opened."""

    downloads: list[str]
    """The model's large files to download. Small files, in `subfolder` and in the top folder, are always added."""
    weights: list[str]
    """The names of the weight files that are then opened, within the model's or the conversion's folder."""
    subfolder: str = ""
    """The folder within the model to open, if the model is not converted."""
    recipe: dict[str, Any] | None = None
    """Every option that decides the conversion's result, as JSON. If this is None, there is no conversion."""
    holds_tokenizer: bool = False
    """If this is True, `Provider.read_tokenizer` finds the tokenizer in the first weight file."""

    @property
    def converts(self) -> bool:
        return self.recipe is not None


@dataclass(frozen=True)
class ConversionJob:
    """Holds what `Provider.convert` needs to make one conversion."""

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

    The function must be defined at module level, and its arguments must be JSON. `report(text)` shows progress.
    """
    stored: Callable[[Precision], Path | None]
    """Returns the folder of this backend's earlier conversion of the model to a precision, if there is one."""
    check_disk: Callable[[int], None]
    """Raises an error unless this many bytes of disk are free."""
    job: Job
    """Work that runs in this process reports its progress to this job, and checks it for cancellation."""


@dataclass(frozen=True)
class Effort:
    """Holds rough estimates for the advisor's plan. Times are in seconds for a billion parameters, on two cores."""

    prefill_token_s: float = 0.016
    decode_token_s: float = 0.28
    convert_s: float = 70.0
    kept_bytes: int | None = None
    """The disk that a conversion and its caches take. If this is None, it is the size of the weights."""
    temporary_bytes: int = 0


class Provider(ABC):
    """Describes one backend. To run a model's own files on the CPU, it needs `name`, `label`, `precisions` and `open`.

    Its module is imported whenever a target is parsed, so it should import heavy libraries only inside its methods.
    """

    name: str
    """The backend's name, in lower case. Unless `traits` says otherwise, it is also the name of its one device."""
    label: str
    precisions: tuple[Precision, ...]
    libraries: tuple[str, ...] = ()
    """The versions of these Python distributions are stored with each run."""
    library_bytes = 150 * 10**6
    """The memory that a process takes with Tokenpace and this backend's libraries, before any model is loaded."""
    converts = False
    """If this is True, the backend runs converted or exported files, and not a model's own weights."""
    export_patterns: tuple[str, ...] = ()
    """These globs match the files of a model that was converted for this backend elsewhere."""
    reads_quantised: tuple[str, ...] = ()
    """The `quant_method`s of the quantised checkpoints that the backend can run or convert."""
    reserved_names = ""
    """A regex for names that no remote endpoint may take, since they would shadow this backend's devices."""

    # Devices

    @property
    def device_names(self) -> tuple[str, ...]:
        """The names of the backend's devices, as an error message lists them."""
        return (self.name,)

    def traits(self, device: str) -> DeviceTraits | None:
        """Describes one of this backend's devices, even if this machine lacks it. Returns None for any other name."""
        if device != self.name:
            return None
        preferred = tuple(precision.name for precision in self.precisions)
        return DeviceTraits(
            device, self.label, self.name, self.precisions, preferred, is_cpu=True, converts=self.converts
        )

    def find_devices(self) -> list[Device]:
        """Returns the backend's devices, including those that this machine lacks, each with the reason."""
        return [Device(self.name, f"{self.label} on {cpu_name()}")]

    def free_memory(self, device: str) -> int:
        """Returns the free bytes of a device. It is called only for a device with memory of its own."""
        return available_memory()

    def release_memory(self, device: str) -> None:
        """Gives cached memory back to a device with memory of its own, after a model has been unloaded from it."""
        return None

    def problems(self) -> list[str]:
        """Returns what `tokenpace doctor` should report about this backend, each problem with how to fix it."""
        return []

    def describe_kernel(self) -> str | None:
        """Says which matrix multiplication kernel is in use, for `tokenpace doctor`, if the backend has several."""
        return None

    def installation(self) -> str | None:
        """If the backend is optional and not installed, this says what it is for and what installing it takes."""
        return None

    def install(self, job: Job) -> None:
        raise InputError(f"{self.label} has nothing to install.")

    # Describing a model before it is downloaded

    def find_source(self, name: str) -> Source | None:
        """Returns the model that a name means, if it is on this machine and only this backend can read it."""
        return None

    def stored_elsewhere(self) -> list[str]:
        """Returns the names, for `find_source`, of the models that other programs have stored on this machine."""
        return []

    def describe_repository(self, files: Collection[str], info: Any) -> tuple[dict[str, Any], int | None] | None:
        """Returns a config and a parameter count from the `ModelInfo` of a Hub model with only this backend's files."""
        return None

    def offered(self, source: Source, device: Device) -> Sequence[Precision]:
        """Returns the precisions to list for a model, including those in which it cannot run."""
        return device.traits.precisions

    def follow_recipe(self, precision: Precision, recipe: RecipePreset) -> Precision:
        """Returns the precision with the preset's options applied. Only needed if a device has `takes_recipes`."""
        raise NotImplementedError

    def find_exports(self, files: Collection[str], fetch: Fetch) -> dict[str, str]:
        """Maps each precision that the model already has in this backend's format to its path within the model."""
        return {}

    def count_export_parameters(self, files: Collection[str], place: str, fetch: Fetch) -> int | None:
        return None

    def has_export(self, source: Source, precision: str) -> bool:
        return False

    def why_not(self, source: Source, device: Device, precision: Precision) -> str | None:
        """Returns why the model's own weights cannot run in this precision, as a clause for a message, or None."""
        return device.missing_precisions.get(precision.name)

    def weight_bytes(self, source: Source, precision: Precision) -> int | None:
        return source.weight_bytes(precision)

    def memory_needed(self, source: Source, precision: Precision) -> int | None:
        return source.typical_memory(precision, self.weight_bytes(source, precision))

    def effort(self, source: Source, device: str, precision: Precision) -> Effort:
        return Effort()

    # Preparing and opening a model's files

    def preparation(self, source: Source, precision: Precision) -> Preparation:
        return Preparation(source.weight_files, source.weight_files)

    def convert(self, job: ConversionJob) -> Path:
        """Builds a folder inside the workspace that holds the preparation's `weights`."""
        raise NotImplementedError

    def read_tokenizer(self, file: Path) -> "Tokenizer | None":
        return None

    def kernel(self, job: Job, target: Target, wait: bool = True) -> str | None:
        """Names the locally compiled kernel that the target will run with, or returns None for the runtime's own.

        Without `wait`, it returns None while the kernel is being compiled, so a later call can give another answer.
        """
        return None

    def import_library(self) -> None:
        """Imports the runtime. It is called before `open`, so that its memory is not counted as the model's."""
        return None

    @abstractmethod
    def open(self, files: ModelFiles) -> "Backend": ...

    def write_script(self, ready: ReadyModel, fallback_template: str | None) -> str | None:
        """Returns a short Python program that runs the model without Tokenpace, or None if the backend has none."""
        return None
