"""Reads the pictures in a row's `image` column: files, data URLs, or the bytes of a Hugging Face dataset."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.images import IMAGE_LIMITS, Image, ImageLimits, is_url
from tokenpace.engine.datasets.cells import is_blank, parse_cell
from tokenpace.engine.datasets.items import Item

PICTURE_COLUMNS = ("image", "images")


@dataclass(frozen=True)
class Pictures:
    folder: Path | None = None
    """The folder that the names of picture files are relative to. If it is `None`, no file is read."""
    limits: ImageLimits = IMAGE_LIMITS

    def added_to(self, item: Item, row: Mapping[str, Any]) -> Item:
        """Returns the item with the row's pictures in the user's first turn. The row's keys are column keys."""
        cells = (parse_cell(row.get(name)) for name in PICTURE_COLUMNS)
        listed = (each for cell in cells for each in (cell if isinstance(cell, list | tuple) else [cell]))
        if not (images := [self._read(each) for each in listed if not is_blank(each)]):
            return item
        messages = item.conversation()
        first = next(number for number, message in enumerate(messages) if message.role == "user")
        messages[first] = messages[first].model_copy(update={"images": (*images, *messages[first].images)})
        return replace(item, prompt=None, messages=tuple(messages))

    def _read(self, cell: Any) -> Image:
        if isinstance(cell, Mapping):
            data = cell.get("bytes")
            cell = f"data:;base64,{data}" if isinstance(data, str) else data or cell.get("path")
        if isinstance(cell, Image):
            return cell
        if not isinstance(cell, str | Path) or is_url(str(cell)):
            return Image(cell, self.limits)
        if self.folder is None:
            raise InputError("On this server a picture cannot be a file's name. Give it as a data URL.")
        return Image(self.folder / Path(cell).expanduser(), self.limits)
