"""Looks up and downloads models on the Hugging Face Hub. One that has been looked up once works offline."""

import contextlib
import hashlib
import json
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from tokenpace.engine.backends.registry import providers
from tokenpace.engine.backends.source import Source, weight_files
from tokenpace.engine.core.errors import InputError, ModelError, TokenpaceError, brief
from tokenpace.engine.core.files import read_json, write_atomically
from tokenpace.engine.core.units import format_size
from tokenpace.engine.models.folders import (
    config_file,
    find_exports,
    first_name,
    parameters_from_sizes,
    read_folder,
    with_sizes,
)
from tokenpace.engine.models.store import with_supplied
from tokenpace.engine.text.tokenizer import CONFIG, has_tokenizer

log = logging.getLogger(__name__)

HUB_TIMEOUT_S = 15
_PINNED = "revisions"
_COMMIT = re.compile(r"[0-9a-f]{40}")


def _repository_folder(name: str) -> Path:
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    return Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=name, repo_type="model")


def snapshot_folder(name: str, revision: str) -> Path:
    return _repository_folder(name) / "snapshots" / revision


def folder_of(source: Source) -> Path:
    return snapshot_folder(source.repository, source.revision) if source.on_hub else Path(source.folder or source.name)


def hub_httpx() -> Any:
    """Returns the HTTP library whose errors the Hub's client raises, which is httpx2 from huggingface-hub 2 on."""
    return getattr(import_module("huggingface_hub.utils"), "httpx", None) or import_module("httpx")


@contextlib.contextmanager
def hub_errors(name: str) -> Iterator[None]:
    """Turns the errors of the Hub's client in this block into ours, each with its way out."""
    from huggingface_hub import errors

    try:
        yield
    except errors.LocalEntryNotFoundError as error:  # wraps whatever kept the file from being fetched
        if error.__cause__ is None:
            raise _unreachable(name, error) from error
        with hub_errors(name):
            raise error.__cause__ from None
    except errors.HFValidationError as error:
        raise InputError(
            f"{name!r} is not a preset, an existing folder or a Hub id. An id looks like OWNER/NAME."
        ) from error
    except errors.GatedRepoError as error:
        raise ModelError(
            f"{name} is gated. Accept its terms on its Hugging Face page, then run `hf auth login` or set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"The Hub has no such revision of {name}.", "no_such_revision") from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status in (401, 403, 404):
            raise InputError(
                f"{name} is not a preset or a folder, and the Hub has no such model for you (HTTP {status}). "
                "Check the spelling; for a private model, run `hf auth login` or set HF_TOKEN."
            ) from error
        raise ModelError(f"The Hub answered HTTP {status} for {name}. Try again later.") from error
    except (hub_httpx().TransportError, ConnectionError) as error:
        raise _unreachable(name, error) from error


def _unreachable(name: str, error: Exception) -> ModelError:
    return ModelError(
        f"{name} is not stored on this machine, and the Hub cannot be reached ({brief(error, 120)}). "
        "Check the network and HF_HUB_OFFLINE, or choose a stored model."
    )


class HubCatalog:
    """Remembers each Hub model's revision and file list. It is only a cache, and can be deleted."""

    def __init__(self, folder: Path, offline: bool = False) -> None:
        self._offline = offline
        self._folder = folder
        self._places = with_supplied(folder)

    def find(self, name: str, update: bool = False) -> Source:
        _check_id(name)
        known = None if update else self._read(self._record(record_name(name)))
        cached_revision = _cached_revision(name)
        if known and cached_revision in (None, known.revision):
            return known
        source = None if update else _from_cache(name, cached_revision)
        if self._offline:
            if source is None:
                raise ModelError(f"{name} is not stored.")
            return source
        try:
            source = source or _ask_hub(name)
        except ModelError:
            if not known:
                raise
            # Another program began to fetch a newer revision, and the Hub is out of reach.
            log.info("%s stays at the revision that is known", name, exc_info=True)
            return known
        return self._saved(source, record_name(name))

    def find_revision(self, name: str, revision: str, update: bool = False) -> Source:
        """Looks up a model at a commit, tag or branch, which leaves the revision that its bare name means alone."""
        _check_id(name)
        record = f"{_PINNED}/{record_name(f'{name}@{revision}')}"
        if not update and (known := self._read(self._record(record))):
            return known
        cached = _from_cache(name, revision) if _COMMIT.fullmatch(revision) else None
        if cached is None and self._offline:
            raise ModelError(f"{name} is not stored.")
        return self._saved(cached or _ask_hub(name, revision), record)

    def known(self, with_pinned: bool = False) -> list[Source]:
        patterns = ("*.json", f"{_PINNED}/*.json") if with_pinned else ("*.json",)
        paths = {path.name: path for place in reversed(self._places) for each in patterns for path in place.glob(each)}
        sources = (source for _, path in sorted(paths.items()) if (source := self._read(path)))
        return list({(source.name, source.revision): source for source in sources}.values())

    def _saved(self, source: Source, record: str) -> Source:
        try:
            write_atomically(self._folder / record, json.dumps(asdict(source)))
        except OSError:
            log.info("What is known of %s could not be kept", source.name, exc_info=True)
        return source

    def _record(self, record: str) -> Path:
        paths = [place / record for place in self._places]
        return next(filter(os.path.exists, paths), paths[0])

    @staticmethod
    def _read(path: Path) -> Source | None:
        try:
            return Source(**record) if (record := read_json(path)) else None
        except (TypeError, TokenpaceError):
            log.info("%s is damaged, and is passed over", path, exc_info=True)
            return None


def _check_id(name: str) -> None:
    from huggingface_hub.utils import validate_repo_id

    with hub_errors(name):
        validate_repo_id(name)


def record_name(name: str) -> str:
    return f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.json"


def download(report: Callable[[str, float], None], name: str, revision: str, files: list[str]) -> None:
    """Fetches a model's files. It runs in a child process, so that it can be cancelled."""
    from huggingface_hub import hf_hub_download
    from tqdm import tqdm

    for number, file in enumerate(files, 1):

        class ProgressBar(tqdm):
            label = f"Downloading {name}, file {number} of {len(files)}"
            received, reported_at = 0.0, 0.0

            def __init__(self, total: int | None = None, initial: int = 0, **options: Any) -> None:
                super().__init__(total=total, disable=True)
                self.received = initial

            def update(self, n: float = 1) -> None:
                self.received += n
                if self.total and time.monotonic() - self.reported_at > 0.2:
                    self.reported_at = time.monotonic()
                    sizes = f"{format_size(self.received)} of {format_size(self.total)}"
                    report(f"{self.label}: {sizes}", min(1.0, self.received / self.total))

        with hub_errors(name):
            hf_hub_download(name, file, revision=revision, tqdm_class=ProgressBar)


def delete_download(source: Source) -> None:
    """Deletes all revisions. The library deletes by commit hash, which a mirror of the model would share."""
    if (folder := _repository_folder(source.repository)).exists():
        shutil.rmtree(folder)


def _cached_revision(name: str) -> str | None:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(str(snapshot_download(name, local_files_only=True))).name
    except errors.LocalEntryNotFoundError:
        return None


def _from_cache(name: str, revision: str | None) -> Source | None:
    """Describes a model that another program has downloaded into the Hub's cache, if all its files are there."""
    if revision is None:
        return None
    folder = snapshot_folder(name, revision)
    try:
        source = read_folder(folder)
        shards = {
            shard for index in folder.glob("*.index.json") for shard in read_json(index).get("weight_map", {}).values()
        }
        sharded = any("-of-" in file for file in source.weight_files)
        suffix = Path(source.weight_files[0]).suffix if source.weight_files else ""
        whole = not sharded or {shard for shard in shards if shard.endswith(suffix)} == set(source.weight_files)
        if source.adapter_files or ((source.weight_files or source.exports) and whole and has_tokenizer(folder)):
            return replace(source, name=name, revision=revision, on_hub=True)
    except InputError:
        log.debug("The cache does not hold the whole of %s", name, exc_info=True)
    return None


def _ask_hub(name: str, pinned: str | None = None) -> Source:
    from huggingface_hub import hf_hub_download, model_info

    with hub_errors(name):
        info = model_info(name, revision=pinned, files_metadata=True, timeout=HUB_TIMEOUT_S)
        files = {file.rfilename: file.size for file in info.siblings or []}
        base_model = first_name(info.card_data.get("base_model")) if info.card_data else None
        descriptions = (provider.describe_repository(files, info) for provider in providers())
        if not weight_files(files) and (described := next(filter(None, descriptions), None)):
            if ".gitattributes" in files and not pinned:  # for the cache's note of the revision, as below
                hf_hub_download(name, ".gitattributes")
            exports, _ = find_exports(files, lambda file: Path(hf_hub_download(name, file, revision=info.sha)), 1)
            return Source(name, str(info.sha), True, files, *described, exports, base_model)
        # Unless it is pinned, this comes from the main branch, so that the cache notes which revision that is.
        config_path = Path(hf_hub_download(name, config_file(name, files), revision=pinned and info.sha))
        revision = (None if pinned else _cached_revision(name)) or str(info.sha)
        config = read_json(config_path)
        for file in {"generation_config.json", CONFIG} & set(files):  # its sampling values and its chat template
            hf_hub_download(name, file, revision=revision)
        parameters = info.safetensors.total if info.safetensors else parameters_from_sizes(files, config)
        exports, parameters = find_exports(
            files, lambda file: Path(hf_hub_download(name, file, revision=revision)), parameters
        )
    return with_sizes(Source(name, revision, True, files, config, parameters, exports, base_model))
