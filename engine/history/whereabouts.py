"""Where history is kept, as the environment says."""

import os
from pathlib import Path

from tokenpace.engine.core.environment import environment
from tokenpace.engine.core.errors import InputError
from tokenpace.engine.history.place import Place
from tokenpace.engine.history.sqlite_file import SqliteFile

FILE_NAME = "tokenpace.db"
SPACE_BUCKET = Path("/data")


def choose_place(home: Path) -> Place:
    variables = environment()
    if url := variables.database_url:
        from tokenpace.engine.history.postgres import PostgresServer  # spares SQLite's users the driver

        return PostgresServer(url)
    on_space = variables.on_a_space
    if variables.bucket:
        bucket = variables.bucket.resolve()
        if not bucket.is_dir():
            raise InputError(f"TOKENPACE_BUCKET names {bucket}, which is not a folder. Mount the bucket there first.")
    elif on_space and os.path.ismount(SPACE_BUCKET) and os.access(SPACE_BUCKET, os.W_OK):
        bucket = SPACE_BUCKET
    else:
        return SqliteFile(home / FILE_NAME, temporary=on_space)
    folder = home if home.is_relative_to(bucket) else bucket / "tokenpace"
    return SqliteFile(folder / FILE_NAME, on_bucket=True)
