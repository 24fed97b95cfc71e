"""Pictures in the page. They travel inside the call that sends them, so others can ask for no file of one."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import gradio as gr

from tokenpace.engine.core.image_files import ImageLimits
from tokenpace.engine.core.images import Image
from tokenpace.ui.web.widgets import markup

_SIDE = 360  # pixels, for a screen of twice the usual density
_ATTACH = (
    '<button type="button" class="tp-attach" aria-label="Add a picture" title="Add a picture, for a vision model">'
    '<svg viewBox="0 0 24 24" aria-hidden="true"><rect x="3" y="4" width="18" height="16" rx="3"/>'
    '<circle cx="9" cy="10" r="1.6"/><path d="m4 18 5.5-4.5 3.5 2.5 3.5-3.5L21 16"/></svg></button>'
    '<input type="file" accept="image/*" multiple hidden><div class="tp-attached"></div>'
)


def attachments(limits: ImageLimits) -> gr.HTML:
    """It stands in the row of a message box, and also takes what is pasted or dropped there. Its value is data URLs."""
    return gr.HTML(
        [],
        html_template=_ATTACH,
        js_on_load=f"tokenpacePictures({{element, props, watch}}, {json.dumps(limits._asdict())});",
        apply_default_css=False,
        elem_classes="tp-attachments",
    )


def read_attached(value: Any, limits: ImageLimits) -> tuple[Image, ...]:
    urls = value if isinstance(value, list) else []
    limits.check_count(len(urls))
    return tuple(Image.from_url(str(url), limits) for url in urls)


def thumbnails(images: Sequence[Image]) -> markup.Html:
    shown = "".join(
        f'<img src="{_thumbnail(image)}" alt="A picture of {image.width} by {image.height} pixels">' for image in images
    )
    return markup.Html(f'<div class="tp-pictures">{shown}</div>' if images else "")


@lru_cache(maxsize=8)
def _thumbnail(image: Image) -> str:
    return image.thumbnail_url(_SIDE)
