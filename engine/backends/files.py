"""The records that describe a model whose files are on disk and ready to open."""

from dataclasses import dataclass
from pathlib import Path

from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.precision import Precision
from tokenpace.engine.core.target import Target

RECIPE_FILE = "recipe.json"
"""This file in a conversion's folder holds the recipe as it was carried out, which each run shows."""


@dataclass(frozen=True)
class ModelFiles:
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
