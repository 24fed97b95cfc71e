"""Where history is kept, as the environment says."""

import os
from pathlib import Path

from tokenpace.engine.errors import InputError
from tokenpace.engine.storage.place import Place
from tokenpace.engine.storage.sqlite_file import SqliteFile

FILE_NAME = "tokenpace.db"
SPACE_BUCKET = Path("/data")


def choose_place(home: Path) -> Place:
    if url := os.environ.get("TOKENPACE_DATABASE_URL", "").strip():
        from tokenpace.engine.storage.postgres import PostgresServer  # spares SQLite's users the driver

        return PostgresServer(url)
    on_space = bool(os.environ.get("SPACE_ID"))
    if named := os.environ.get("TOKENPACE_BUCKET"):
        bucket = Path(named).expanduser().resolve()
        if not bucket.is_dir():
            raise InputError(f"TOKENPACE_BUCKET names {bucket}, which is not a folder. Mount the bucket there first.")
    elif on_space and os.path.ismount(SPACE_BUCKET) and os.access(SPACE_BUCKET, os.W_OK):
        bucket = SPACE_BUCKET
    else:
        return SqliteFile(home / FILE_NAME, temporary=on_space)
    folder = home if home.is_relative_to(bucket) else bucket / "tokenpace"
    return SqliteFile(folder / FILE_NAME, on_bucket=True)
