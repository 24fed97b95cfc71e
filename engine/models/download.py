"""Fetching a model's files from the Hub. Runs in a child process, so that it can be cancelled."""

import time
from collections.abc import Callable
from typing import Any

from tokenpace.engine.core.units import format_size
from tokenpace.engine.models.hub import hub_errors


def download(report: Callable[[str, float], None], name: str, revision: str, files: list[str]) -> None:
    from huggingface_hub import hf_hub_download
    from tqdm import tqdm

    for number, file in enumerate(files, 1):

        class Bar(tqdm):
            label = f"Downloading {name}, file {number} of {len(files)}"
            received, reported_at = 0.0, 0.0

            def __init__(self, total: int | None = None, initial: int = 0, **options: Any) -> None:
                super().__init__(total=total, disable=True)
                self.received = initial

            def update(self, n: float = 1) -> None:
                self.received += n
                if self.total and time.monotonic() - self.reported_at > 0.2:
                    self.reported_at = time.monotonic()
                    sizes = f"{format_size(self.received)} of {format_size(self.total)}"
                    report(f"{self.label}: {sizes}", min(1.0, self.received / self.total))

        with hub_errors(name):
            hf_hub_download(name, file, revision=revision, tqdm_class=Bar)
