"""The user's own prompts, which a benchmark, a quality measurement and the advisor can use instead of built-in ones."""

import itertools
from pathlib import Path

from tokenpace.engine.core.errors import InputError
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.core.validation import Text, Validated
from tokenpace.engine.datasets.items import Item, Prompts
from tokenpace.engine.datasets.reader import read_items

MAX_PROMPTS = 1000


class OwnPrompts(Validated):
    """The fields of a request that give prompts, as a list or in a file."""

    prompts: Prompts | None = None
    file: Path | None = None
    column: Text | None = None
    raw: bool = False
    """Whether these prompts go without a chat template."""

    @property
    def has_prompts(self) -> bool:
        return self.prompts is not None or self.file is not None

    def check_prompts(self) -> None:
        if self.prompts is not None and self.file is not None:
            raise ValueError("Give either prompts or a file")
        if self.raw and not self.has_prompts:
            raise ValueError("Raw mode is for prompts of your own. Give some, or leave it out")

    def read_prompts(self, limit: int | None = MAX_PROMPTS) -> tuple[list[Item], list[Notice]]:
        """Returns the usable prompts, if any were given, and notices about the file and the rows that hold none."""
        if not self.has_prompts:
            if self.column:
                raise InputError("A column needs a file of prompts. Give one, or leave it out.", field="column")
            return [], []
        source = read_items(self.prompts, self.file, self.column)
        items = list(itertools.islice(source, limit and limit + 1))
        if limit and len(items) > limit:
            raise InputError(f"There are over {limit:,} prompts, and each would be measured. Keep a sample of them.")
        problems = [f"Skipped {item.place(n)}: {item.problem}" for n, item in enumerate(items, 1) if item.problem]
        if len(problems) == len(items):
            raise InputError(" ".join(["There are no prompts to measure. Add some.", *problems[:3]]))
        if len(problems) > 3:
            problems[3:] = [f"{len(problems) - 3:,} more prompts were skipped."]
        notices = [*source.survey().notes, *(Notice(problem, "row_skipped") for problem in problems)]
        return [item for item in items if not item.problem], notices
