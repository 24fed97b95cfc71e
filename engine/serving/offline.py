"""What can run with no download, no conversion and no question to the Hub."""

from pathlib import Path

from tokenpace.engine.backends.source import Source
from tokenpace.engine.core.errors import TokenpaceError
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.target import Target
from tokenpace.engine.models.library import ModelLibrary
from tokenpace.engine.models.placement import Option
from tokenpace.engine.models.placer import Placer
from tokenpace.engine.presets import ModelPreset


class OfflineLibrary(ModelLibrary):
    """Takes the steps of a real load, and fails wherever that would fetch something."""

    def __init__(self, placer: Placer, home: Path) -> None:
        super().__init__(home, placer.library.trust_remote_code, offline=True)
        self._placer = placer

    def options(self, preset: ModelPreset) -> dict[Option, bool]:
        """Each of a model's options, and whether it is ready to load. Empty if the model is not here."""
        try:
            source = self.find(preset.model)
        except (TokenpaceError, OSError):
            return {}
        return {
            option: option.problem is None and self._is_ready(source, option.target, preset.tokenizer)
            for option in self._placer.options(source)
        }

    def _is_ready(self, source: Source, target: Target, tokenizer: str | None) -> bool:
        try:
            return self.is_stored(source, target) and bool(self.prepare(Job(), source, target, tokenizer))
        except (TokenpaceError, OSError):
            return False
