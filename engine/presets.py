"""Reads the built-in presets, and then the user's own, which replace those of the same name."""

import json
import logging
import re
import tomllib
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Literal, Self, TypeVar

import tomli_w
from pydantic import Field, model_validator

from tokenpace.engine.core.errors import InputError, StorageError
from tokenpace.engine.core.files import read_text, write_atomically
from tokenpace.engine.core.precision import RECIPE_NAME
from tokenpace.engine.core.request import Message
from tokenpace.engine.core.settings import Settings, StopText
from tokenpace.engine.core.validation import Text, Validated
from tokenpace.engine.text.templates import compile_template

log = logging.getLogger(__name__)

_NAME = re.compile(r"\w[\w .+-]{0,59}")


class ModelPreset(Validated):
    model: Text
    description: Text = ""
    template: Text | None = None
    tokenizer: Text | None = None


class SamplingPreset(Settings):
    description: Text = ""

    def settings(self) -> Settings:
        return Settings(**self.model_dump(exclude={"description"}))


class TemplatePreset(Validated):
    jinja: Text
    description: Text = ""
    stop: tuple[StopText, ...] = ()

    @model_validator(mode="after")
    def _compiles(self) -> Self:
        compile_template(self.jinja)
        return self


class WorkloadPreset(Validated):
    """A workload is a prompt or a conversation for benchmarks."""

    description: Text = ""
    extends: Text | None = None
    """The name of an earlier workload, from which this one inherits the fields that it does not set."""
    prompt: Text | None = None
    messages: tuple[Message, ...] = ()
    system: Text | None = None
    raw: bool = False
    sampling: Text | None = None
    max_tokens: int = Field(default=128, ge=1, le=10_000_000)
    ignore_eos: bool = False

    @model_validator(mode="after")
    def _has_one_text(self) -> Self:
        if not self.extends and (self.prompt is None) == (not self.messages):
            raise ValueError("Give either a prompt or messages")
        return self


class RecipePreset(Validated):
    """Quantisation options. A field that is left out has the default of int4 or int8, whichever starts the name."""

    description: Text = ""
    symmetric: bool | None = None
    group_size: Literal[0, 16, 32, 64, 128, 256] | None = None
    """How many weights share a scale. 0 means one scale for each channel."""
    int8_share: float | None = Field(default=None, ge=0, lt=1)
    all_layers: bool | None = None
    """Whether the embeddings and the last layer are quantised too."""
    awq: bool | None = None
    calibration: bool | None = None


Preset = ModelPreset | SamplingPreset | TemplatePreset | WorkloadPreset | RecipePreset
Kind = TypeVar("Kind", bound=Preset)
_TABLES: dict[str, type[Preset]] = {
    "models": ModelPreset,
    "sampling": SamplingPreset,
    "templates": TemplatePreset,
    "workloads": WorkloadPreset,
    "recipes": RecipePreset,
}


@dataclass
class Presets:
    models: dict[str, ModelPreset] = field(default_factory=dict)
    sampling: dict[str, SamplingPreset] = field(default_factory=dict)
    templates: dict[str, TemplatePreset] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    workloads: dict[str, WorkloadPreset] = field(default_factory=dict)
    recipes: dict[str, RecipePreset] = field(default_factory=dict)

    def model(self, name: str) -> ModelPreset:
        """Finds a model's preset by name or by Hub id, so that either gets its template and tokenizer."""
        by_id = (preset for preset in reversed(self.models.values()) if preset.model == name)
        return self.models.get(name) or next(by_id, None) or ModelPreset(model=name)

    def settings(self, name: str) -> Settings:
        return self._find("sampling preset", self.sampling, name).settings()

    def template(self, name_or_jinja: str) -> TemplatePreset:
        if "{{" in name_or_jinja or "{%" in name_or_jinja:
            return TemplatePreset(jinja=name_or_jinja)
        return self._find("template", self.templates, name_or_jinja, "Or give Jinja of your own.")

    def workload(self, name: str) -> WorkloadPreset:
        return self._find("workload", self.workloads, name)

    def recipe(self, name: str) -> RecipePreset:
        return self._find("recipe", self.recipes, name)

    def _find(self, kind: str, known: dict[str, Kind], name: str, *advice: str) -> Kind:
        if name not in known:
            refusal = f"There is no {kind} {name[:80]!r}. Choose from {', '.join(known)}."
            raise InputError(" ".join([refusal, *self.problems, *advice]))
        return known[name]

    def add(self, text: str, origin: str) -> None:
        """Adds a file's presets. A bad entry goes into `problems`, so that one typing error does not cost the rest."""
        try:
            document = tomllib.loads(text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            log.info("The preset file %s was skipped", origin, exc_info=True)
            self.problems.append(f"Preset file {origin} was skipped: {error}.")
            return
        for table, entries in document.items():
            if table not in _TABLES or not isinstance(entries, dict):
                headings = ", ".join(f"[{known}.NAME]" for known in _TABLES)
                self.problems.append(f"{origin}: {table!r} was skipped. Use {headings}.")
                continue
            for name, fields in entries.items():
                try:
                    getattr(self, table)[name] = self._extended(_build(table, name, fields))
                except InputError as error:
                    log.info("A preset in %s was skipped", origin, exc_info=True)
                    self.problems.append(f"{origin}: preset {table}.{name} was skipped: {error}")

    def _extended(self, preset: Preset) -> Preset:
        if not (isinstance(preset, WorkloadPreset) and preset.extends):
            return preset
        if preset.extends not in self.workloads:
            raise InputError(f"it extends {preset.extends[:80]!r}, and no workload before it has that name.")
        own = preset.model_dump(exclude_unset=True, exclude={"extends"})
        replaced = {"prompt", "messages"} if own.keys() & {"prompt", "messages"} else set()
        return WorkloadPreset(**self.workloads[preset.extends].model_dump(exclude=replaced) | own)


def _build(table: str, name: str, fields: object) -> Preset:
    if not isinstance(fields, dict):
        raise InputError(f"it should be a table, headed [{table}.NAME].")
    if any(isinstance(value, dict) and key not in _TABLES[table].model_fields for key, value in fields.items()):
        raise InputError(f'a name with a dot needs quotes, as in [{table}."my-1.5b"].')
    preset = _TABLES[table](**fields)
    _check_name(name, preset)
    return preset


def _check_name(name: str, preset: Preset) -> None:
    """Refuses a malformed name, and a recipe that does not suit the precision that its name starts with."""
    if not _NAME.fullmatch(name) or name != name.strip():
        raise InputError(
            "A preset's name has 1 to 60 letters, digits, spaces or . + - _, and starts with a letter or digit."
        )
    if not isinstance(preset, RecipePreset):
        return
    if not RECIPE_NAME.fullmatch(name):
        raise InputError("a recipe's name is int8- or int4-, then lower-case letters, digits, . or -, as in int4-mine.")
    of_int4 = preset.model_dump(exclude_none=True, exclude={"description", "symmetric"})
    if name.startswith("int8") and of_int4:
        raise InputError(f"{next(iter(of_int4))} applies only to int4. An int8 recipe can only be symmetric or not.")


def built_in_texts(name: str) -> dict[str, str]:
    return tomllib.loads((resources.files("tokenpace.presets") / "texts" / f"{name}.toml").read_text(encoding="utf-8"))


@cache
def _built_in() -> Presets:
    presets = Presets()
    for file in sorted(resources.files("tokenpace.presets").iterdir(), key=lambda file: file.name):
        if file.name.endswith(".toml"):
            presets.add(file.read_text(encoding="utf-8"), file.name)
    return presets


class PresetStore:
    """Reads the user's files at each use, so that an edit needs no restart."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def load(self) -> Presets:
        presets = Presets(**{table: entries.copy() for table, entries in vars(_built_in()).items()})
        # Presets saved from the web page load last, so that they override any others of the same name.
        paths = [path for path in self.folder.glob("[!.]*") if path.suffix.lower() == ".toml"]
        for path in sorted(paths, key=lambda path: (path.name.startswith("saved-"), path.name)):
            try:
                presets.add(read_text(path), path.name)
            except InputError as error:
                log.info("The preset file %s was skipped", path.name, exc_info=True)
                presets.problems.append(f"A preset file was skipped: {error}")
        return presets

    def save(self, name: str, preset: Preset, replace: bool = False) -> Path:
        """Saves a preset in a file of its own, so that no file of the user's is rewritten."""
        _check_name(name, preset)
        table = next(table for table, kind in _TABLES.items() if isinstance(preset, kind))
        if not replace and name in getattr(self.load(), table):
            raise InputError(f"A preset named {name!r} exists. Choose another name, or choose to replace it.")
        # Escaping capitals keeps two names apart on file systems that ignore case.
        safe = re.sub(r"[^a-z0-9.-]", lambda match: f"_{ord(match[0]):x}_", name)
        if len(safe) > 200:
            raise InputError("This name is too long for a file. Shorten it.")
        path = self.folder / f"saved-{table}-{safe}.toml"
        fields = preset.model_dump(mode="json", exclude_defaults=True)
        if "json_schema" in fields:  # TOML has no null, and would reorder the properties
            fields["json_schema"] = json.dumps(fields["json_schema"], indent=2)
        try:
            write_atomically(path, tomli_w.dumps({table: {name: fields}}))
        except OSError as error:
            raise StorageError(f"Cannot write {path}: {error.strerror}.") from None
        return path
