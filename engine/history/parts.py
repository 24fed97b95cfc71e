"""Deduplicates what many rows have in common: pictures, and the prefixes of long prompts.

A document is JSON text. What is cut from it goes into `parts`, named by its hash, and the row keeps a list of pieces
that join to the very same text. A picture is one part. A prompt is a chain of blocks, each hashed with its parent, so
a chat's turn adds only the new blocks. `holdings` records which rows refer to each picture, or to a chain's last block.
"""

import base64
import hashlib
import json
import re
from collections.abc import Collection, Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from tokenpace.engine.history.database import GARBLED, chunked, insert
from tokenpace.engine.history.schema import holdings, parts

BLOCK = 896  # so that four blocks fill one SQLite page
_PICTURE = r'"data:image/[\w.+-]{1,20};base64,(?P<picture>[A-Za-z0-9+/]{4,}+)'
_PROMPT = r'"prompt": "(?P<text>(?:[^"\\]++|\\.)*+)|"prompt_token_ids": \[(?P<ids>[\d, ]*+)'
_PICTURES, _PICTURES_AND_PROMPTS = re.compile(_PICTURE), re.compile(f"{_PICTURE}|{_PROMPT}")
_AS_PIECES = '["'

Pieces = list[str | dict[str, str]]
"""A document as a row holds it: a list of literal texts, and of references {"picture": id} and {"chain": id}."""


class Holder(NamedTuple):
    """Identifies a row that refers to shared parts."""

    kind: str
    """This is "run", "chat", or the part of a study: "form", "request", "result" or "items"."""
    id: str
    owner: str | None


class SharedPart(NamedTuple):
    parent: str | None
    data: bytes

    @property
    def id(self) -> str:
        return hashlib.sha256(f"{self.parent}:".encode() + self.data).hexdigest()[:32]


class PartWriter:
    """Cuts the shared parts out of documents, and stores them in the transaction that writes the documents' rows."""

    def __init__(self) -> None:
        self._parts: dict[str, SharedPart] = {}
        self._held: dict[Holder, dict[str, int]] = {}

    def cut(self, holder: Holder, text: str, prompts: bool = True) -> Pieces | None:
        """Returns the text as pieces, or None if it has no part to share and should be stored as it is."""
        held, done = self._held.setdefault(holder, {}), 0
        pieces: Pieces = []
        for found in (_PICTURES_AND_PROMPTS if prompts else _PICTURES).finditer(text):
            is_picture = found.lastgroup == "picture"
            start, end = found.span(found.lastgroup or 0)
            end -= (end - start) % (4 if is_picture else BLOCK)  # an incomplete group or block stays in the row
            if end == start:
                continue
            if is_picture:
                data = base64.b64decode(text[start:end])
                last = self._add(SharedPart(None, data))
                held[last] = len(data)
            else:
                last = ""
                for at in range(start, end, BLOCK):
                    last = self._add(SharedPart(last or None, text[at : at + BLOCK].encode()))
                held.setdefault(last, 0)
            pieces += [text[done:start], {"picture" if is_picture else "chain": last}]
            done = end
        return [*pieces, text[done:]] if pieces else None

    def of_value(self, holder: Holder, value: dict[str, Any], prompts: bool = True) -> Pieces | dict[str, Any]:
        """Returns what to store for a value in a JSON column."""
        return self.cut(holder, json.dumps(value), prompts) or value

    def of_text(self, holder: Holder, text: str | None) -> str | None:
        """Returns what to store for JSON text in a text column."""
        return json.dumps(pieces) if (pieces := self.cut(holder, text or "")) else text

    def store(self, connection: sa.Connection, replacing: bool = False) -> None:
        """Writes the parts. With `replacing`, it also frees the parts that only these rows' old content needed."""
        if self._parts:
            rows = [{"id": name, **part._asdict()} for name, part in self._parts.items()]
            connection.execute(_insert_or_repair(connection), rows)
            now = datetime.now(UTC)
            rows = [
                {"holder": holder.id, "kind": holder.kind, "part": part, "owner": holder.owner}
                | {"picture_bytes": size, "since": now}
                for holder, held in self._held.items()
                for part, size in held.items()
            ]
            connection.execute(insert(connection, holdings).on_conflict_do_nothing(), rows)
        if replacing:
            for holder, held in self._held.items():
                own = sa.and_(holdings.c.holder == holder.id, holdings.c.kind == holder.kind)
                for stale in chunked(set(connection.scalars(sa.select(holdings.c.part).where(own))) - held.keys()):
                    _free_parts(connection, own & holdings.c.part.in_(stale))

    def _add(self, part: SharedPart) -> str:
        name = part.id
        self._parts[name] = part
        return name


def _insert_or_repair(connection: sa.Connection) -> sa.Insert:
    """Returns an upsert that overwrites a corrupt stored part, which would otherwise spoil new rows too."""
    new = insert(connection, parts)
    values = {"parent": new.excluded.parent, "data": new.excluded.data}
    differs = sa.or_(*(parts.c[name].is_distinct_from(value) for name, value in values.items()))
    return new.on_conflict_do_update(index_elements=["id"], set_=values, where=differs)


def release(connection: sa.Connection, kinds: Sequence[str], ids: Collection[str]) -> None:
    """Deletes the parts that only these rows hold. Call it in the transaction that deletes the rows."""
    _free_parts(connection, holdings.c.holder.in_(ids) & holdings.c.kind.in_(kinds))


def _free_parts(connection: sa.Connection, which: sa.ColumnElement[bool]) -> None:
    """Deletes these holdings, and then the parts that no other holding or chain needs."""
    loose = set(connection.scalars(sa.select(holdings.c.part).where(which)))
    if not loose:
        return
    connection.execute(holdings.delete().where(which))
    parent_of = {row.id: row.parent for row in _chains(connection, loose, with_data=False)}
    needed: set[str] = set()
    for chunk in chunked(parent_of):
        needed.update(connection.scalars(sa.select(holdings.c.part).where(holdings.c.part.in_(chunk)).distinct()))
        children = connection.execute(sa.select(parts.c.id, parts.c.parent).where(parts.c.parent.in_(chunk)))
        needed.update(child.parent for child in children if child.id not in parent_of)
    for name in needed:
        while name in parent_of:
            name = parent_of.pop(name)
    for chunk in chunked(parent_of):
        connection.execute(parts.delete().where(parts.c.id.in_(chunk)))


def _read_parts(connection: sa.Connection, documents: Iterable[Pieces]) -> dict[str, SharedPart]:
    """Returns all the parts of these documents by id, except any whose content does not match its hash."""
    last = {name for pieces in documents for piece in pieces if isinstance(piece, dict) for name in piece.values()}
    found = ((row.id, SharedPart(row.parent, bytes(row.data))) for row in _chains(connection, last, with_data=True))
    return {name: part for name, part in found if part.id == name}


def _joined(stored: str | Pieces, known: dict[str, SharedPart]) -> str:
    """Returns the document's original text, or "" if one of its parts is missing."""
    try:
        return stored if isinstance(stored, str) else "".join(_text_of(piece, known) for piece in stored)
    except GARBLED:
        return ""


def _text_of(piece: str | dict[str, str], known: dict[str, SharedPart]) -> str:
    if isinstance(piece, str):
        return piece
    if "picture" in piece:
        return base64.b64encode(known[piece["picture"]].data).decode()
    chain = [known[piece["chain"]]]
    while parent := chain[-1].parent:
        chain.append(known[parent])
    return b"".join(part.data for part in reversed(chain)).decode()


def _chains(connection: sa.Connection, last: Iterable[str], with_data: bool) -> Iterable[sa.Row]:
    """Returns these parts, and all the earlier blocks of their chains."""
    columns = [parts.c.id, parts.c.parent, *([sa.cast(parts.c.data, sa.LargeBinary).label("data")] * with_data)]
    for chunk in chunked(last):
        chain = sa.select(parts.c.id, parts.c.parent).where(parts.c.id.in_(chunk)).cte(recursive=True)
        chain = chain.union(sa.select(parts.c.id, parts.c.parent).join(chain, parts.c.id == chain.c.parent))
        yield from connection.execute(sa.select(*columns).where(parts.c.id.in_(sa.select(chain.c.id)))).all()


def undecoded(column: sa.Column) -> sa.Label:
    """Selects a JSON column unparsed, so that a damaged value fails its own row and not the query."""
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
        known = _read_parts(connection, (one for row in each for one in row.values() if isinstance(one, list)))
        texts = [{name: _joined(one, known) for name, one in row.items()} for row in each]
        broken = [row for row, text in zip(stored, texts, strict=True) if "" in text.values()]
        # A reader takes no lock, so a row and its parts may be deleted between the two queries. Hence the retry.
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
