"""Looks up and downloads models on the Hugging Face Hub. A model that has been looked up once is found offline."""

import contextlib
import hashlib
import json
import logging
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
from tokenpace.engine.models.folders import completed, config_file, first_name, parameters_from_sizes, read_folder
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
    """Turns huggingface_hub's errors in this block into Tokenpace's, each with advice on how to fix it."""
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
        self._places = with_supplied(folder)

    def find(self, name: str, update: bool = False, revision: str | None = None) -> Source:
        """Looks up a model. Asking for a `revision` does not change which revision later lookups get by default."""
        from huggingface_hub.utils import validate_repo_id

        with hub_errors(name):
            validate_repo_id(name)
        if revision:
            record = f"{_PINNED}/{record_name(f'{name}@{revision}')}"
            cached = revision if _COMMIT.fullmatch(revision) else None
        else:
            record, cached = record_name(name), None if update else _cached_revision(name)
        records = (place / record for place in self._places)
        known = None if update else next(filter(None, map(_read_record, records)), None)
        if known and cached in (None, known.revision):
            return known
        source = _from_cache(name, cached) if cached else None
        if self._offline:
            if source is None:
                raise ModelError(f"{name} is not stored.")
            return source
        try:
            source = source or _ask_hub(name, revision)
        except ModelError:
            if not known:
                raise
            # Another program began to fetch a newer revision, and the Hub is out of reach.
            log.info("%s stays at the revision that is known", name, exc_info=True)
            return known
        try:
            write_atomically(self._places[0] / record, json.dumps(asdict(source)))
        except OSError:
            log.info("What is known of %s could not be kept", name, exc_info=True)
        return source

    def known(self, with_pinned: bool = False) -> list[Source]:
        """Returns the models that have been looked up. `with_pinned` adds those looked up at a specific revision."""
        patterns = ("*.json", f"{_PINNED}/*.json") if with_pinned else ("*.json",)
        paths = {path.name: path for place in reversed(self._places) for each in patterns for path in place.glob(each)}
        sources = filter(None, (_read_record(path) for _, path in sorted(paths.items())))
        return list({(source.name, source.revision): source for source in sources}.values())


def _read_record(path: Path) -> Source | None:
    try:
        return Source(**record) if (record := read_json(path)) else None
    except (OSError, TypeError, TokenpaceError):
        log.info("%s is damaged, and is passed over", path, exc_info=True)
        return None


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
    """Deletes all of a model's revisions. huggingface_hub deletes by commit, which could also hit a mirror's files."""
    if (folder := _repository_folder(source.repository)).exists():
        shutil.rmtree(folder)


def _cached_revision(name: str) -> str | None:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(str(snapshot_download(name, local_files_only=True))).name
    except errors.LocalEntryNotFoundError:
        return None


def _from_cache(name: str, revision: str) -> Source | None:
    """Describes a model that another program has downloaded into the Hub's cache, if all its files are there."""
    folder = snapshot_folder(name, revision)
    try:
        source = read_folder(folder)
        weights, indexes = set(source.weight_files), map(read_json, folder.glob("*.index.json"))
        sharded = any("-of-" in file for file in weights)
        whole = not sharded or any(set(index.get("weight_map", {}).values()) == weights for index in indexes)
        if source.adapter_files or ((weights or source.exports) and whole and has_tokenizer(folder)):
            return replace(source, name=name, revision=revision, on_hub=True)
    except InputError:
        log.debug("The cache does not hold the whole of %s", name, exc_info=True)
    return None


def _ask_hub(name: str, pinned: str | None) -> Source:
    from huggingface_hub import hf_hub_download, model_info

    def fetch(file: str) -> Path:
        return Path(hf_hub_download(name, file, revision=revision))

    with hub_errors(name):
        info = model_info(name, revision=pinned, files_metadata=True, timeout=HUB_TIMEOUT_S)
        files, revision = {file.rfilename: file.size for file in info.siblings or []}, str(info.sha)
        descriptions = (provider.describe_repository(files, info) for provider in providers())
        described = None if weight_files(files) else next(filter(None, descriptions), None)
        first = ".gitattributes" if described else config_file(name, files)
        if first in files and not pinned:  # only a file from the main branch makes the cache note its revision
            hf_hub_download(name, first)
            revision = _cached_revision(name) or revision
        if described:
            config, parameters = described
        else:
            config = read_json(fetch(first))
            parameters = info.safetensors.total if info.safetensors else parameters_from_sizes(files, config)
            for file in {"generation_config.json", CONFIG} & set(files):  # its sampling values and its chat template
                fetch(file)
        base_model = first_name(info.card_data.get("base_model")) if info.card_data else None
        return completed(Source(name, revision, True, files, config, parameters, base_model=base_model), fetch)
