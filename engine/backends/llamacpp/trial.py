"""Tries a file in another process before this one opens it, since llama.cpp ends its process on some damage."""

import hashlib
import logging
import os
from pathlib import Path
from typing import Literal

from tokenpace.engine.backends.llamacpp.header import damaged, parts_of, read_header
from tokenpace.engine.backends.llamacpp.part import cache_folder, part_folder, part_record
from tokenpace.engine.core.child import ChildCrashed, ChildFailed, ChildTimedOut, run_in_child
from tokenpace.engine.core.errors import InputError, ModelError
from tokenpace.engine.core.stream import Job

log = logging.getLogger(__name__)

Use = Literal["tokenizer", "processor", "gpu"]
_KILLED = -9
_BASE_LIMIT_S, _SLOWEST_BYTES_PER_S = 180, 2 * 10**6
# Every byte that UTF-8 can hold: a vocabulary that lacks one makes llama.cpp abort only when it meets it.
_EVERY_BYTE = "".join(map(chr, [*range(0x800), *range(0x800, 0xD800, 0x800), *range(0xE000, 0x110000, 0x1000)]))


def try_out(path: Path, use: Use) -> None:
    """Opens the file in a child process, unless it has passed before with this build of llama.cpp."""
    read_header(path)
    stats = [path.with_name(name).stat() for name in parts_of(path.name)]
    saved = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    key = repr((str(path), use, saved, part_folder().name, part_record()))
    passed = cache_folder() / "tried" / hashlib.sha256(os.fsencode(key)).hexdigest()[:24]
    if passed.exists():
        return
    _run(path, use, _BASE_LIMIT_S + sum(stat.st_size for stat in stats) / _SLOWEST_BYTES_PER_S)
    try:
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()
    except OSError:
        log.info("The trial of %s could not be noted, and will be repeated", path, exc_info=True)


def _run(path: Path, use: Use, limit_s: float) -> None:
    arguments, variables = {"file": str(path), "use": use}, {"GGML_NO_BACKTRACE": "1"}  # or it would start a debugger
    try:
        run_in_child(Job(), "trial", open_in_child, arguments, time_cap_s=limit_s, variables=variables)
    except ChildTimedOut:
        raise damaged(path, f"it had not loaded after {limit_s:.0f} s") from None
    except ChildFailed as error:
        raise damaged(path, str(error)[:200]) from None
    except ChildCrashed as crash:
        if crash.status == _KILLED:
            advice = "Unload a model or lower the precision."
            raise ModelError(f"There is too little memory to load {path}. {advice}") from None
        cause = crash.last_line.rpartition("/")[2].strip()[:200]
        raise damaged(path, cause or f"llama.cpp crashed with status {crash.status}") from None
    except InputError as error:  # the request is not at fault, and a GPU's refusal must let the processor try
        raise ModelError(str(error)) from None


def open_in_child(report: object, file: str, use: Use) -> None:
    from tokenpace.engine.backends.base import Feed
    from tokenpace.engine.backends.llamacpp.model import LlamaCpp
    from tokenpace.engine.backends.llamacpp.tokenizer import GgufTokenizer

    if use == "tokenizer":
        tokenizer = GgufTokenizer(Path(file))
        tokenizer.decode(tokenizer.encode(_EVERY_BYTE, add_special_tokens=True))
        tokenizer.decode(list(tokenizer.vocabulary().values()), with_special=True)
    else:
        LlamaCpp(Path(file), "", use_gpu=use == "gpu").step([Feed(0, 0, [0] * 5, keep=5)])
