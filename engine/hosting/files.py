"""Remembers which visitor of a public server owns each upload and download, so that a leaked link opens nothing."""

from pathlib import Path

REMEMBERED_FILES = 100_000


class FileOwners:
    def __init__(self) -> None:
        self._owned: dict[tuple[Path, str], None] = {}  # oldest first

    def add(self, path: Path, owner: str) -> None:
        """Gives the owner a file, or the files in a folder."""
        self._owned[path.resolve(), owner] = None
        if len(self._owned) > REMEMBERED_FILES:
            self._owned.pop(next(iter(self._owned)), None)

    def has(self, file: Path, owner: str) -> bool:
        return any((path, owner) in self._owned for path in (file.resolve(), file.resolve().parent))
