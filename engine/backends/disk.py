"""Locking and disk checks for work that fills a folder, such as a download, a conversion or an installation."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenpace.engine.core.errors import ModelError, StorageError
from tokenpace.engine.core.stream import Job, locked
from tokenpace.engine.core.units import format_size


@contextmanager
def workspace(job: Job, folder: Path, work: str, variable: str) -> Iterator[Path]:
    """Locks `folder` against other processes, yields an empty scratch folder in it, and removes that afterwards.

    `work` ("conversion") and `variable` ("TOKENPACE_HOME", which sets where the folder is) are used in messages.
    """
    scratch = folder / ".scratch"
    try:
        with locked(job, folder / ".lock", f"Waiting for another {work} to end"):
            shutil.rmtree(scratch, ignore_errors=True)  # a process that was killed may have left it
            own = scratch / uuid.uuid4().hex  # a new name, since a child of that process may still write to the old one
            own.mkdir(parents=True)
            try:
                yield own
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        advice = f"Free some space, or move {variable}."
        raise StorageError(f"Cannot write to {folder}: {error.strerror}. {advice}") from error


def check_disk(work: str, folder: Path, variable: str, needed: int) -> None:
    """Refuses work that needs more bytes than the disk of `folder` has free. The folder need not exist yet."""
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    if needed > free:
        raise ModelError(
            f"{work} needs about {format_size(needed)} of disk, and {format_size(free)} is free. "
            f"Free some space, or move {variable}."
        )
