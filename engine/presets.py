"""Built-in presets, with the user's own laid over them."""

import re
import tomllib
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any, Self

import tomli_w
from pydantic import model_validator

from tokenpace.engine.errors import InputError, StorageError
from tokenpace.engine.files import read_text, write_atomically
from tokenpace.engine.settings import Settings, StopText
from tokenpace.engine.text.templates import compile_template
from tokenpace.engine.validation import Text, Validated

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


Preset = ModelPreset | SamplingPreset | TemplatePreset
_TABLES: dict[str, type[Preset]] = {
    "models": ModelPreset,
    "sampling": SamplingPreset,
    "templates": TemplatePreset,
}


@dataclass
class Presets:
    models: dict[str, ModelPreset] = field(default_factory=dict)
    sampling: dict[str, SamplingPreset] = field(default_factory=dict)
    templates: dict[str, TemplatePreset] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def model(self, name: str) -> ModelPreset:
        """A model named by its id gets its preset's template and tokenizer too."""
        by_id = (preset for preset in reversed(self.models.values()) if preset.model == name)
        return self.models.get(name) or next(by_id, None) or ModelPreset(model=name)

    def settings(self, name: str) -> Settings:
        if name not in self.sampling:
            raise InputError(self._unknown("sampling preset", name, self.sampling))
        return self.sampling[name].settings()

    def template(self, name_or_jinja: str) -> TemplatePreset:
        if name_or_jinja in self.templates:
            return self.templates[name_or_jinja]
        if "{{" not in name_or_jinja and "{%" not in name_or_jinja:
            raise InputError(self._unknown("template", name_or_jinja, self.templates) + " Or give Jinja of your own.")
        return TemplatePreset(jinja=name_or_jinja)

    def add(self, text: str, origin: str) -> None:
        """A bad entry is set aside with its reason, so that one typing error does not cost the rest."""
        try:
            document = tomllib.loads(text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            self.problems.append(f"Preset file {origin} was skipped: {error}.")
            return
        for table, entries in document.items():
            if table not in _TABLES or not isinstance(entries, dict):
                self.problems.append(
                    f"{origin}: {table!r} was skipped. Use {', '.join(f'[{t}.NAME]' for t in _TABLES)}."
                )
                continue
            for name, fields in entries.items():
                try:
                    getattr(self, table)[name] = _build(table, name, fields)
                except InputError as error:
                    self.problems.append(f"{origin}: preset {table}.{name} was skipped: {error}")

    def _unknown(self, kind: str, name: str, known: dict[str, Any]) -> str:
        return " ".join([f"There is no {kind} {name[:80]!r}. Choose from {', '.join(known)}.", *self.problems])


def _build(table: str, name: str, fields: object) -> Preset:
    _check_name(name)
    if not isinstance(fields, dict):
        raise InputError(f"it should be a table, headed [{table}.NAME].")
    if any(isinstance(value, dict) for value in fields.values()):
        raise InputError(f'a name with a dot needs quotes, as in [{table}."my-1.5b"].')
    return _TABLES[table](**fields)


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name) or name != name.strip():
        raise InputError(
            "A preset's name has 1 to 60 letters, digits, spaces or . + - _, and starts with a letter or digit."
        )


def built_in_texts(name: str) -> dict[str, str]:
    return tomllib.loads((resources.files("tokenpace.presets") / "texts" / f"{name}.toml").read_text(encoding="utf-8"))


class PresetStore:
    """Reads the files at each use, so that an edit needs no restart."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        built_in = resources.files("tokenpace.presets").iterdir()
        self._built_in = {f.name: f.read_text(encoding="utf-8") for f in built_in if f.name.endswith(".toml")}

    def load(self) -> Presets:
        presets = Presets()
        for name, text in sorted(self._built_in.items()):
            presets.add(text, name)
        # The page's file goes last, so that what was just saved is what is used.
        paths = [path for path in self.folder.glob("[!.]*") if path.suffix.lower() == ".toml"]
        for path in sorted(paths, key=lambda path: (path.name.startswith("saved-"), path.name)):
            try:
                presets.add(read_text(path), path.name)
            except InputError as error:
                presets.problems.append(f"A preset file was skipped: {error}")
        return presets

    def save(self, name: str, preset: Preset, replace: bool = False) -> Path:
        """Each goes in a file of its own, so that no file of the user's is rewritten."""
        _check_name(name)
        table = next(table for table, kind in _TABLES.items() if isinstance(preset, kind))
        if not replace and name in getattr(self.load(), table):
            raise InputError(f"A preset named {name!r} exists. Choose another name, or choose to replace it.")
        # Escaping capitals keeps two names apart on file systems that ignore case.
        safe = re.sub(r"[^a-z0-9.-]", lambda match: f"_{ord(match[0]):x}_", name)
        if len(safe) > 200:
            raise InputError("This name is too long for a file. Shorten it.")
        path = self.folder / f"saved-{table}-{safe}.toml"
        document = {table: {name: preset.model_dump(mode="json", exclude_defaults=True)}}
        try:
            write_atomically(path, tomli_w.dumps(document))
        except OSError as error:
            raise StorageError(f"Cannot write {path}: {error.strerror}.") from None
        return path
