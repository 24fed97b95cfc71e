"""Finds a model by name, and gets its files ready to load by downloading, merging or converting them."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from tokenpace.engine.backends.disk import check_disk
from tokenpace.engine.backends.provider import ModelFiles, Preparation, ReadyModel, precision_of
from tokenpace.engine.backends.registry import provider_of, providers
from tokenpace.engine.backends.source import ADAPTER_CONFIG, Source, is_adapter
from tokenpace.engine.core.child import ChildFailed, run_in_child
from tokenpace.engine.core.errors import InputError, ModelError
from tokenpace.engine.core.files import read_json
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.precision import Precision
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import Target, without_url
from tokenpace.engine.models import adapters
from tokenpace.engine.models.conversion import Converter, conversion_for
from tokenpace.engine.models.folders import check_runnable, first_name, only_export, read_folder
from tokenpace.engine.models.hub import HubCatalog, download, folder_of
from tokenpace.engine.models.repair import TokenizerRepair
from tokenpace.engine.models.store import ModelStore
from tokenpace.engine.presets import PresetStore
from tokenpace.engine.text.tokenizer import PIPELINE, TEMPLATE, TOKENIZER_FILES, has_tokenizer, read_chat_template

log = logging.getLogger(__name__)


class ModelLibrary:
    """Knows every model that this machine has or can fetch, in any form."""

    def __init__(self, home: Path, trust_remote_code: bool, offline: bool = False) -> None:
        """With `offline`, the library takes the steps of a real load, but fails wherever it would download."""
        self._offline = offline
        self._presets = PresetStore(home / "presets")
        self.store = ModelStore(home)
        self.catalog = HubCatalog(home / "hub", offline)
        self.converter = Converter(self.store, trust_remote_code)
        self.tokenizers = TokenizerRepair(self.store, trust_remote_code)
        self.trust_remote_code = trust_remote_code

    def find(self, name: str, update: bool = False) -> Source:
        """Describes a model without downloading its weights. `update` asks the Hub for a newer revision."""
        name = without_url(name)
        if own := next(filter(None, (provider.find_source(name) for provider in providers())), None):
            return own
        if folder := local_folder(name):
            source = read_folder(folder)
        elif name.count("/") == 2:
            repository, _, subfolder = name.rpartition("/")
            whole = self.catalog.find(repository, update)
            source = only_export(whole, subfolder, folder_of(whole).joinpath)
        else:
            source = self.catalog.find(name, update)
        if is_adapter(source.files):
            adapters.check_mergeable(source)
            return adapters.merged_source(self._base_of(source, update), source, self.store)
        check_runnable(source, self.trust_remote_code)
        return source

    def _base_of(self, adapter: Source, update: bool) -> Source:
        failures, revision = [], adapters.base_revision(adapter)
        for name in adapters.base_names(adapter):
            try:
                folder = _folder_named_by(adapter, name)
                base = read_folder(folder) if folder else self.catalog.find(name, update, revision)
            except InputError as error:
                if error.code == "no_such_revision":
                    raise InputError(
                        f"{adapter.name} was trained on revision {revision!s:.40} of {name}, which the Hub lacks, and "
                        f"another would give other replies. Correct or remove `revision` in its {ADAPTER_CONFIG}.",
                        error.code,
                    ) from error
                log.info("The base of %s is not %s", adapter.name, name, exc_info=True)
                failures.append(str(error))
                continue
            except ModelError as error:
                raise ModelError(f"{adapter.name} is an adapter, and needs its base model. {error}") from error
            if is_adapter(base.files):
                raise InputError(f"The base of {adapter.name}, {name}, is an adapter too. Merge that with peft first.")
            check_runnable(base, self.trust_remote_code)
            return base
        raise InputError(
            f"{adapter.name} is an adapter, and its base model was not found. {' '.join(failures[:1])} "
            f"Put the base's Hub id or folder in base_model_name_or_path, in its {ADAPTER_CONFIG}."
        )

    def preparation_of(self, source: Source, target: Target) -> Preparation:
        return provider_of(target.device).preparation(source, self._precision(target))

    def is_stored(self, source: Source, target: Target) -> bool:
        """Says whether the target needs no download and no conversion."""
        if self.preparation_of(source, target).converts:
            return self._converted(source, target) is not None
        if source.merged_from:
            return self.store.find(adapters.merge_of(source)) is not None
        return not _missing(source, self._files_for(source, target))

    def earlier_failure(self, source: Source, target: Target) -> ChildFailed | None:
        return self.converter.earlier_failure(source, provider_of(target.device), self._precision(target))

    def prepare(self, job: Job, source: Source, target: Target, tokenizer: str | None) -> ReadyModel:
        """Downloads, merges and converts what the target lacks. `tokenizer` names a model whose tokenizer to use."""
        named = self._tokenizer_of(job, tokenizer) if tokenizer else None
        preparation = self.preparation_of(source, target)
        folder = self._converted(source, target) if preparation.converts else None
        folder = folder or self._make(job, source, target, needs_tokenizer=not (named or preparation.holds_tokenizer))
        if preparation.holds_tokenizer:
            own: Path | None = folder / preparation.weights[0]
        else:  # An export's tokenizer is often kept once, above the precisions' folders.
            places = [folder, folder_of(source), *([] if source.weight_files else [folder.parent])]
            own = next(filter(has_tokenizer, places), None)
        tokenizer_folder = named or own or self._base_tokenizer(job, source)
        warnings: list[Notice] = []
        # If the model has no tokenizer.json, the exporter made one as `load_tokenizer` would, so it needs no repair.
        may_be_altered = PIPELINE in source.files or tokenizer_folder != folder or not preparation.converts
        if may_be_altered and not self._offline and not (source.merged_from and tokenizer_folder == own):
            tokenizer_folder, warnings = self.tokenizers.repair(tokenizer_folder, partial(_fetch, job))
        cache = self.store.compile_cache(source.name, target.precision, provider_of(target.device).name)
        weights = tuple(preparation.weights)
        files = ModelFiles(target, folder, cache, self.trust_remote_code, source.rope_switch, weights=weights)
        size = sum((folder / name).stat().st_size for name in weights)
        return ReadyModel(source, files, tokenizer_folder, size, tuple(warnings))

    def _make(self, job: Job, source: Source, target: Target, needs_tokenizer: bool) -> Path:
        """Downloads, merges or converts, and returns the folder. It checks for a tokenizer before each slow step."""
        if source.merged_from:
            self._merge(job, source, *source.merged_from)
        else:
            if needs_tokenizer and source.on_hub and not (_lists_tokenizer(source) or self.own_tokenizer(job, source)):
                self._base_tokenizer(job, source)
            self._download(job, source, self._files_for(source, target))
        preparation = self.preparation_of(source, target)
        folder = folder_of(source) / preparation.subfolder
        if not preparation.converts:
            return folder
        if needs_tokenizer and not has_tokenizer(folder):
            self._base_tokenizer(job, source)
        return self.converter.convert(job, source, folder, provider_of(target.device), self._precision(target))

    def _merge(self, job: Job, source: Source, base: Source, adapter: Source) -> None:
        if self.store.find(adapters.merge_of(source)):
            return
        if self._offline:
            raise ModelError(f"{source.name} is not stored.")
        self._download(job, adapter, adapter.small_files() + adapter.adapter_files)
        self._download(job, base, base.small_files(with_code=self.trust_remote_code) + base.weight_files)
        self.converter.merge(job, source, base, adapter)

    def generation_config(self, source: Source) -> dict[str, Any]:
        configs = (read_json(folder / "generation_config.json") for folder in self._folders_of(source))
        return next(filter(None, configs), {})

    def has_chat_template(self, source: Source, tokenizer: str | None = None) -> bool:
        """Says whether the model has a chat template, as far as the files on this machine show."""
        if not tokenizer and source.config.get("chat_template"):  # a GGUF file holds its own template
            return True
        folders = self._folders_of(source)
        borrowed = tokenizer or (None if _lists_tokenizer(source) else source.base_model)
        if borrowed:
            folders = [folder_of(other) for other in self.catalog.known() if other.name == borrowed]
            folders += [Path(borrowed).expanduser()] if tokenizer or not source.on_hub else []
        return (not borrowed and TEMPLATE in source.files) or any(map(read_chat_template, folders))

    def _folders_of(self, source: Source) -> list[Path]:
        own = [folder_of(source) / place for place in ("", *source.exports.values())]
        own += [folder_of(part) for part in reversed(source.merged_from or ())]
        return own + self.store.folders_of(source.name, source.revision)

    def own_tokenizer(self, job: Job, source: Source) -> Path | None:
        """Downloads the model's small files, and returns their folder if it has a tokenizer."""
        self._download(job, source, source.small_files(with_code=self.trust_remote_code))
        return folder_of(source) if has_tokenizer(folder_of(source)) else None

    def downloads(self, source: Source, target: Target) -> list[str]:
        """Returns the model's own files that the target runs from, or none if it runs from a conversion."""
        return [] if self.preparation_of(source, target).converts else self._files_for(source, target)

    def _precision(self, target: Target) -> Precision:
        precision = precision_of(target)
        if not precision.base:
            return precision
        return provider_of(target.device).follow_recipe(precision, self._presets.load().recipe(target.precision))

    def _converted(self, source: Source, target: Target) -> Path | None:
        return self.store.find(conversion_for(source, provider_of(target.device), self._precision(target)))

    def _files_for(self, source: Source, target: Target) -> list[str]:
        """Lists the files to download, weights last, so that a model whose weights are present is complete."""
        preparation = self.preparation_of(source, target)
        small = [] if preparation.holds_tokenizer else source.small_files(preparation.subfolder, self.trust_remote_code)
        return small + preparation.downloads

    def _download(self, job: Job, source: Source, files: list[str]) -> None:
        if not (missing := _missing(source, files)):
            return
        if not source.on_hub:
            raise InputError(f"{source.name} lacks {missing[0]}. Copy or export the model again.")
        if self._offline:
            raise ModelError(f"{source.name} is not stored.")
        check_disk(source.name, folder_of(source), "HF_HOME", sum(source.files.get(name) or 0 for name in missing))
        _fetch(job, source.repository, source.revision, missing)

    def _tokenizer_of(self, job: Job, name: str, named_by: Source | None = None) -> Path:
        name = without_url(name)
        folder = _folder_named_by(named_by, name) or self.own_tokenizer(job, self.catalog.find(name))
        if folder is None or not has_tokenizer(folder):
            raise InputError(f"{name} has no tokenizer files. Name a model or folder that has.")
        return folder

    def _base_tokenizer(self, job: Job, source: Source) -> Path:
        """Returns the tokenizer of the model that a card or a config names as the base, or refuses the model."""
        failure = ""
        for name in (source.base_model, first_name(source.config.get("_name_or_path"))):
            if name and name != source.name:
                try:
                    return self._tokenizer_of(job, name, source)
                except (InputError, ModelError) as error:
                    log.info("The tokenizer of %s cannot be used", name, exc_info=True)
                    failure = f" Its base model's could not be used: {error}"
        raise InputError(
            f"{source.name} has no tokenizer. Name the model that it was made from with `tokenizer`, "
            f"or in a preset.{failure}",
            field="tokenizer",
        )


def _missing(source: Source, files: list[str]) -> list[str]:
    return [name for name in files if not (folder_of(source) / name).is_file()]


def _lists_tokenizer(source: Source) -> bool:
    return any(Path(name).name in TOKENIZER_FILES for name in source.files)


def _folder_named_by(source: Source | None, name: str) -> Path | None:
    """Returns the local folder for a name in `source`'s config or card. A Hub model may never name a local folder."""
    return None if source and source.origins[0].on_hub else local_folder(name)


def _fetch(job: Job, name: str, revision: str, files: list[str]) -> None:
    job.report("download", f"Downloading {name}")
    try:
        run_in_child(job, "download", download, {"name": name, "revision": revision, "files": files})
    except ChildFailed as error:
        raise ModelError(f"The download of {name} failed ({error}). Try again.") from error


def local_folder(name: str) -> Path | None:
    """Returns the folder that a name means, or None if the name may be a Hub id."""
    try:
        path = Path(name).expanduser()
        if path.is_dir():
            return path.resolve()
        is_file = path.is_file()
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"Cannot open {name[:200]!r} as a folder: {getattr(error, 'strerror', error)}.") from error
    if is_file:
        raise InputError(f"{name} is a file. Name a .gguf file, or the folder that holds the model's config.json.")
    if path.is_absolute() or name.startswith((".", "~")):
        raise InputError(f"There is no folder {name}. Check the path.")
    return None
