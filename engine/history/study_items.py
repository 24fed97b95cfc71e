"""Stores a study's many small results one by one, such as a batch's rows and an evaluation's cells."""

import copy
import json
import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

import sqlalchemy as sa

from tokenpace.engine.core.errors import StorageError
from tokenpace.engine.history.database import CHUNK, HEAVY_CHUNK, Database, chunked
from tokenpace.engine.history.parts import Holder, PartWriter, read_whole, select_with, undecoded
from tokenpace.engine.history.redactor import Redactor
from tokenpace.engine.history.schema import studies, study_items
from tokenpace.engine.history.studies import MAX_ROWS, storable

log = logging.getLogger(__name__)
_ROW, _COLUMN, _MARK = study_items.c.row, study_items.c.column, study_items.c.mark


@dataclass(frozen=True)
class StudyItem:
    row: int
    column: int
    content: dict[str, Any]
    key: str | None = None
    """A cache key of up to 64 characters that covers the item's inputs, so that a later study can reuse the item."""
    mark: str = ""
    """Views filter rows by this word, such as "failed"."""


class StudyItems:
    """One study's items. New ones wait in memory until they are flushed, however long the database fails.

    `count` and `page` choose the rows that have one of `marks`, and with `differing`, only those whose marks differ.
    """

    def __init__(self, database: Database, study_id: str, owner: str | None) -> None:
        self._database, self._study, self._owner = database, study_id, owner
        self._own, self._redactor = study_items.c.study == study_id, Redactor()
        self._waiting: list[StudyItem] = []
        self._flushing = threading.Lock()

    def redacted(self, redactor: Redactor) -> Self:
        """Returns a view of the same items, waiting ones included, that redacts what it reads."""
        view = copy.copy(self)
        view._redactor = redactor
        return view

    def put(self, item: StudyItem) -> None:
        """Adds an item, or replaces the item at the same row and column."""
        self._waiting.append(item)

    def find(self, keys: Iterable[str], own: bool) -> dict[str, dict[str, Any]]:
        """Returns the newest content for each key: from this study if `own`, else from the owner's other studies."""
        query = (
            sa.select(study_items.c.study, study_items.c.key, undecoded(study_items.c.content))
            .join_from(study_items, studies, study_items.c.study == studies.c.id)
            .where(studies.c.owner == self._owner, self._own if own else ~self._own)
            .order_by(studies.c.updated_at)
        )
        found: dict[str, dict[str, Any]] = {}
        try:
            for chunk in chunked(keys):
                for row in self._read(query.where(study_items.c.key.in_(chunk))):
                    with self._database.damage.skipped("study", row["study"]):
                        found[row["key"]] = dict(json.loads(row["content"]))
        except StorageError:
            log.info("Earlier items could not be looked up", exc_info=True)
        return found

    def flush(self) -> None:
        place = sa.and_(sa.bindparam("row") == _ROW, sa.bindparam("column") == _COLUMN)
        with self._flushing:
            while chunk := self._waiting[:CHUNK]:
                part_writer = PartWriter()
                rows = list({(item.row, item.column): self._values(item, part_writer) for item in chunk}.values())
                with self._database.transaction(write=True) as connection:
                    connection.execute(study_items.delete().where(self._own, place), rows)
                    connection.execute(study_items.insert(), rows)
                    part_writer.store(connection)
                del self._waiting[: len(chunk)]

    def _values(self, item: StudyItem, part_writer: PartWriter) -> dict[str, Any]:
        text = json.dumps(item.content, default=str)  # a spreadsheet's cell can be a date
        content = part_writer.of_text(Holder("items", self._study, self._owner), text)
        return vars(item) | {"study": self._study, "mark": storable(item.mark), "content": content}

    def count(self, *, marks: Sequence[str] = (), differing: bool = False) -> int:
        """Returns the number of rows."""
        query = sa.select(sa.func.count().label("rows")).select_from(self._rows(marks, differing).subquery())
        return self._read(query)[0]["rows"]

    def page(
        self, offset: int, limit: int, *, marks: Sequence[str] = (), differing: bool = False
    ) -> list[list[StudyItem]]:
        chosen = self._rows(marks, differing).order_by(_ROW).offset(_bounded(offset)).limit(_bounded(limit))
        items = self._items(self._stored(_ROW.in_(chosen)))
        return [list(row) for _, row in groupby(items, key=lambda item: item.row)]

    def each(self) -> Iterator[StudyItem]:
        """Yields the items by row and then by column, holding only a few in memory at a time."""
        last = (-1, -1)
        while chunk := self._stored(sa.tuple_(_ROW, _COLUMN) > last, HEAVY_CHUNK):
            yield from self._items(chunk)
            last = chunk[-1]["row"], chunk[-1]["column"]

    def unsaved(self) -> list[StudyItem]:
        """Returns the items that are only in memory, which is all of them if the database has never worked."""
        return self._redactor.redact(list(self._waiting))

    def _rows(self, marks: Sequence[str], differing: bool) -> sa.Select:
        query = sa.select(_ROW).where(self._own).group_by(_ROW).correlate(None)
        if marks:
            query = query.having(sa.func.count(sa.case((_MARK.in_(marks), 1))) > 0)
        return query.having(sa.func.min(_MARK) != sa.func.max(_MARK)) if differing else query

    def _stored(self, where: sa.ColumnElement[bool], limit: int | None = None) -> list[dict[str, Any]]:
        query = select_with(study_items, "content").where(self._own, where)
        return self._read(query.order_by(_ROW, _COLUMN).limit(limit))

    def _items(self, rows: list[dict[str, Any]]) -> list[StudyItem]:
        items = []
        for row in rows:
            with self._database.damage.skipped("study", self._study):
                content = self._redactor.redact(dict(json.loads(row["content"])))
                items.append(StudyItem(row["row"], row["column"], content, row["key"], row["mark"]))
        return items

    def _read(self, query: sa.Select) -> list[dict[str, Any]]:
        with self._redactor.redacting_errors():
            self.flush()
            with self._database.transaction() as connection:
                return read_whole(connection, query, ["content"])


def _bounded(number: int) -> int:
    return min(max(number, 0), MAX_ROWS)
