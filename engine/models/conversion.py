"""Converts or merges a model once, in a child process, and publishes the result in the store."""

import contextlib
import json
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from tokenpace.engine.backends.disk import check_disk, workspace
from tokenpace.engine.backends.provider import ConversionJob, Provider
from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.child import ChildFailed, ChildTimedOut, run_in_child
from tokenpace.engine.core.environment import environment
from tokenpace.engine.core.errors import ModelError, TokenpaceError
from tokenpace.engine.core.files import read_json, write_atomically
from tokenpace.engine.core.machine import available_memory, library_versions
from tokenpace.engine.core.pip import PipFailed
from tokenpace.engine.core.precision import Precision
from tokenpace.engine.core.stream import Job
from tokenpace.engine.models.adapters import MERGED_WEIGHTS, kept_files, merge, merge_of
from tokenpace.engine.models.hub import folder_of
from tokenpace.engine.models.store import Conversion, ModelStore
from tokenpace.engine.text.tokenizer import is_read_directly, save_tokenizer

MEMORY_CAP_SHARE = 0.9


def conversion_for(source: Source, provider: Provider, precision: Precision) -> Conversion:
    recipe = provider.preparation(source, precision).recipe or {}
    return Conversion(source.name, source.revision, precision.name, recipe, provider.name)


class Converter:
    def __init__(self, store: ModelStore, trust_remote_code: bool) -> None:
        self._store = store
        self._trust_remote_code = trust_remote_code
        self._check_disk = partial(check_disk, "The conversion", store.folder, "TOKENPACE_HOME")
        self.busy = threading.Event()
        """This is set while a conversion runs, and so competes with replies for the processor."""

    def convert(self, job: Job, source: Source, weights: Path, provider: Provider, precision: Precision) -> Path:
        conversion = conversion_for(source, provider, precision)
        run = partial(_run, job, f"Converting {Path(source.name).name} to {provider.label} {precision.name}, once: ")

        def stored(other: Precision) -> Path | None:
            return self._store.find(conversion_for(source, provider, other))

        try:
            with self._workspace(job) as scratch:
                if folder := self._store.find(conversion):  # another process made it while this one waited
                    return folder
                inputs = (source, weights, precision, conversion.options, scratch, self._trust_remote_code)
                built = provider.convert(ConversionJob(*inputs, run, stored, self._check_disk, job))
                if is_read_directly(weights, self._trust_remote_code):
                    save_tokenizer(weights, built)
                self._store.failure_record(conversion).unlink(missing_ok=True)
                return self._store.publish(conversion, built, provider.preparation(source, precision).weights)
        except PipFailed as error:  # not recorded on disk, so `auto` skips this conversion only until a restart
            raise ChildFailed(str(error)) from error
        except ChildFailed as error:
            text = f"{source.name} could not be converted for {provider.label} ({error}). Try it on PyTorch, with @cpu."
            with contextlib.suppress(OSError):
                record = json.dumps({"circumstances": self._circumstances(), "error": text})
                write_atomically(self._store.failure_record(conversion), record)
            raise ChildFailed(text) from error

    def merge(self, job: Job, source: Source, base: Source, adapter: Source) -> None:
        """Merges an adapter into its base. `source` describes the result."""
        try:
            with self._workspace(job) as scratch:
                if self._store.find(merge_of(source)):
                    return
                self._check_disk(source.files[MERGED_WEIGHTS] or 0)
                built = scratch / "merged"
                _run(
                    job,
                    f"Merging {Path(source.name).name} into its base, once: ",
                    merge,
                    name=source.name,
                    base=str(folder_of(base)),
                    adapter=str(folder_of(adapter)),
                    files={name: str(folder_of(p)) for p in (base, adapter) for name in kept_files(p, adapter)},
                    output=str(built),
                    dtype=source.config["dtype"],
                    trust_remote_code=self._trust_remote_code,
                )
                self._store.publish(merge_of(source), built, [MERGED_WEIGHTS])
        except ChildFailed as error:
            raise ModelError(f"{source.name} could not be merged into {base.name} ({error}). Try again.") from error

    def earlier_failure(self, source: Source, provider: Provider, precision: Precision) -> ChildFailed | None:
        """Returns this conversion's recorded failure with these library versions, if any. `convert` retries anyway."""
        try:
            record = read_json(self._store.failure_record(conversion_for(source, provider, precision)))
        except TokenpaceError:  # damaged
            return None
        return ChildFailed(str(record.get("error"))) if record.get("circumstances") == self._circumstances() else None

    @contextlib.contextmanager
    def _workspace(self, job: Job) -> Iterator[Path]:
        with workspace(job, self._store.folder, "conversion", "TOKENPACE_HOME") as folder:
            self.busy.set()
            try:
                yield folder
            finally:
                self.busy.clear()

    def _circumstances(self) -> dict[str, object]:
        """Returns what a failure may depend on. Tokenpace's version stands for the exporter's pinned libraries."""
        return {**library_versions(), "trust_remote_code": self._trust_remote_code}


def _run(job: Job, label: str, function: Callable[..., None], **arguments: Any) -> None:
    cap = int(available_memory() * MEMORY_CAP_SHARE)
    try:
        run_in_child(job, "convert", function, arguments, label, cap, environment().convert_timeout)
    except ChildTimedOut as error:
        raise ModelError(f"{error} Raise TOKENPACE_CONVERT_TIMEOUT to allow more.") from None
