"""Reads the JSON documents in rows, and joins in their shared parts. A damaged document fails only its own row."""

import json
from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from tokenpace.engine.history.damage import GARBLED
from tokenpace.engine.history.parts import Pieces, SharedPart, join, read_parts

_AS_PIECES = '["'


def undecoded(column: sa.Column) -> sa.Label:
    return sa.cast(column, sa.Text().with_variant(sa.LargeBinary(), "sqlite")).label(column.name)


def select_with(table: sa.Table, *documents: str) -> sa.Select:
    """Returns a query for every column, which leaves the named documents undecoded for `read_whole`."""
    return sa.select(*(undecoded(column) if column.name in documents else column for column in table.columns))


def read_whole(connection: sa.Connection, query: sa.Select, documents: Collection[str]) -> list[dict[str, Any]]:
    """Returns the query's rows, with whole JSON text in the `documents` columns, or "" where that is damaged."""
    before = None
    while True:
        stored = [dict(row) for row in connection.execute(query).mappings()]
        each = [{name: _as_stored(row[name]) for name in documents if row.get(name) is not None} for row in stored]
        known = read_parts(connection, (one for row in each for one in row.values() if isinstance(one, list)))
        texts = [{name: _joined(one, known) for name, one in row.items()} for row in each]
        broken = [row for row, text in zip(stored, texts, strict=True) if "" in text.values()]
        # A reader takes no lock, so the parts of a row may have gone with it since it was read.
        if not broken or broken == before:
            return [row | text for row, text in zip(stored, texts, strict=True)]
        before = broken


def without_parts(stored: str | bytes) -> str:
    """Returns a stored document without its shared parts. If those were only pictures, it is still valid JSON."""
    found = _as_stored(stored)
    return found if isinstance(found, str) else "".join(piece for piece in found if isinstance(piece, str))


def _as_stored(stored: str | bytes) -> str | Pieces:
    try:
        text = stored if isinstance(stored, str) else stored.decode()
        if not text.startswith(_AS_PIECES):
            return text
        pieces = json.loads(text)
        sound = all(isinstance(one, str) or all(isinstance(name, str) for name in one.values()) for one in pieces)
    except GARBLED:
        return ""
    return pieces if sound else ""


def _joined(stored: str | Pieces, known: dict[str, SharedPart]) -> str:
    try:
        return stored if isinstance(stored, str) else join(stored, known)
    except GARBLED:
        return ""
