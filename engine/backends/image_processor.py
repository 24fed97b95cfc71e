"""Turns a picture into tiles and tokens. It needs transformers, so it is imported only with the first picture."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from tokenpace.engine.backends.architectures import FAMILIES, IMAGE_CONFIGS
from tokenpace.engine.core.errors import InputError, brief
from tokenpace.engine.core.images import Image
from tokenpace.engine.core.notices import Notice
from tokenpace.engine.text.image_tokens import PreparedImage, Tile
from tokenpace.engine.text.tokenizer import Tokenizer

# Qwen's own limit is 16,384, but its encoder takes quadratic time: a phone's photo would take many minutes.
MAX_QWEN_TOKENS = 2048


class ImageProcessor:
    def __init__(self, folders: Sequence[Path], tokenizer: Tokenizer) -> None:
        """Reads the model's configuration files, each from the first of the folders that has it."""
        self.config = transformers.AutoConfig.from_pretrained(_holding(folders, "config.json"), trust_remote_code=False)
        self._pixels = transformers.AutoImageProcessor.from_pretrained(
            _holding(folders, *IMAGE_CONFIGS), trust_remote_code=False
        )
        self._tokenizer = tokenizer
        self.token_id: int = self.config.image_token_id
        self._token = self._spelling(self.token_id)
        family = FAMILIES[self.config.model_type]
        self.marker = self._spelling(self.config.boi_token_id) if family == "gemma3" else self._token
        """The text that the chat template writes in the place of a picture."""
        layouts = {"idefics3": self._idefics3, "gemma3": self._gemma3, "mistral3": self._mistral3, "qwen": self._qwen}
        self._lay_out = layouts[family]

    def prepare(self, image: Image) -> PreparedImage:
        try:
            return self._lay_out(image)
        except (ValueError, RuntimeError) as error:
            raise InputError(
                f"This model cannot take a picture of {image.width} by {image.height} pixels ({brief(error, 160)}). "
                "Crop or resize it."
            ) from error

    def _idefics3(self, image: Image) -> PreparedImage:
        """Lays a picture out as a grid of tiles, followed by the whole picture as one more tile."""
        vision, around = self.config.vision_config, "<fake_token_around_image>"
        tokens = (vision.image_size // vision.patch_size) ** 2 // self.config.scale_factor**2
        found = self._process(image, return_row_col_info=True)
        rows, columns, filling = range(found["rows"].item()), range(found["cols"].item()), self._token * tokens
        lines = ["".join(f"{around}<row_{r + 1}_col_{c + 1}>{filling}" for c in columns) + "\n" for r in rows]
        text = "".join(lines) + "\n" * bool(lines) + f"{around}<global-img>{filling}{around}"
        return PreparedImage(text, [Tile(tokens, {"pixel_values": p[None, None]}) for p in found["pixel_values"][0]])

    def _gemma3(self, image: Image) -> PreparedImage:
        tokens, pixels = self.config.mm_tokens_per_image, self._process(image, do_pan_and_scan=False)["pixel_values"]
        text = f"\n\n{self.marker}{self._token * tokens}{self._spelling(self.config.eoi_token_id)}\n\n"
        return PreparedImage(text, [Tile(tokens, {"pixel_values": pixels}, bidirectional=True)])

    def _mistral3(self, image: Image) -> PreparedImage:
        side = self.config.vision_config.patch_size * self.config.spatial_merge_size
        found = self._process(image, patch_size=side)
        rows, columns = (int(size) // side for size in found["image_sizes"][0])
        text = "[IMG_BREAK]".join([self._token * columns] * rows) + "[IMG_END]"
        return PreparedImage(text, [Tile(rows * columns, found)])

    def _qwen(self, image: Image) -> PreparedImage:
        merge, own = self.config.vision_config.spatial_merge_size, self._pixels.size
        most = MAX_QWEN_TOKENS * (self.config.vision_config.patch_size * merge) ** 2
        size = {"shortest_edge": own["shortest_edge"], "longest_edge": min(own["longest_edge"], most)}
        found = self._process(image, size=size)
        rows, columns = (int(patches) // merge for patches in found["image_grid_thw"][0, 1:])
        shrunk = most < min(own["longest_edge"], image.width * image.height)
        text = f"A picture was shrunk to {most / 1e6:.1f} megapixels. Crop it to keep detail."
        warning = Notice(text, "picture_shrunk") if shrunk else None
        return PreparedImage(self._token * rows * columns, [Tile(rows * columns, found, (rows, columns))], warning)

    def _process(self, image: Image, **options: Any) -> dict[str, np.ndarray]:
        found = self._pixels([image.pil()], return_tensors="np", **options)
        return {name: np.asarray(value) for name, value in found.items()}

    def _spelling(self, token_id: int) -> str:
        if (token := self._tokenizer.token(token_id)) is None:
            raise ValueError(f"its tokenizer lacks the picture token, {token_id}")
        return token


def _holding(folders: Sequence[Path], *names: str) -> Path:
    found = next((folder for name in names for folder in folders if (folder / name).is_file()), None)
    if found is None:
        raise ValueError(f"it has no {names[0]}")
    return found
