"""Turns a pasted address of a model's page on the Hugging Face Hub into the model's id."""

import re
from urllib.parse import unquote

from tokenpace.engine.core.errors import InputError

_URL = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/([^?#]*).*", re.IGNORECASE)
_VIEWS = ("tree", "blob", "resolve", "raw", "commit")
_OTHER_PAGES = ("", "datasets", "spaces", "collections", "papers", "docs", "blog", "models", "organizations")


def without_url(name: str) -> str:
    """Returns OWNER/NAME, with the subfolder or GGUF file if the address has one. Other names are unchanged."""
    if not (match := _URL.fullmatch(name)):
        return name
    steps = unquote(match[1]).strip("/").split("/")
    if steps[0] in _OTHER_PAGES or not "".join(steps).isprintable():
        raise InputError(f"{name[:200]} is not a model's page. Paste the address of one, or its id: OWNER/NAME.")
    length = 1 if steps[1:2] and steps[1] in _VIEWS else 2  # the oldest models have no owner
    repository, rest = "/".join(steps[:length]).removesuffix(".git"), steps[length:]
    if len(rest) < 2 or rest[0] not in _VIEWS:
        return repository
    view, revision, *path = rest
    if revision != "main":
        raise InputError(
            f"Tokenpace fetches a model's main branch, and this address names {revision!r}. Name {repository}, "
            "or fetch that revision with `hf download --revision` and name its folder."
        )
    is_part = len(path) == 1 and (view == "tree" or path[0].endswith(".gguf"))
    return f"{repository}/{path[0]}" if is_part else repository
