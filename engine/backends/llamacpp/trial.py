"""Trying a file in another process before this one opens it, since llama.cpp ends its process on some damage."""

import hashlib
import logging
import os
import subprocess
import sys
from pathlib import Path
from typing import Literal

from tokenpace.engine.backends.llamacpp.header import damaged, parts_of, read_header
from tokenpace.engine.backends.llamacpp.part import cache_folder, part_folder, part_record
from tokenpace.engine.core.errors import ModelError, TokenpaceError

log = logging.getLogger(__name__)

Use = Literal["tokenizer", "processor", "gpu"]
_REFUSED = 3
_KILLED = -9
_BASE_LIMIT_S, _SLOWEST_BYTES_PER_S = 180, 2 * 10**6
# Every byte that UTF-8 can hold: a vocabulary that lacks one makes llama.cpp abort only when it meets it.
_EVERY_BYTE = "".join(map(chr, [*range(0x800), *range(0x800, 0xD800, 0x800), *range(0xE000, 0x110000, 0x1000)]))


def try_out(path: Path, use: Use) -> None:
    """Once for each file and build."""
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
    package_parent = str(Path(sys.modules["tokenpace"].__path__[0]).parent)
    start = f"import sys; sys.path.append({package_parent!r}); import {__name__} as trial; trial.main()"
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-X", "utf8", "-c", start, path, use],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=limit_s,
            env=os.environ | {"GGML_NO_BACKTRACE": "1"},  # or it would start a debugger
        )
    except subprocess.TimeoutExpired:
        raise damaged(path, f"it had not loaded after {limit_s:.0f} s") from None
    if not child.returncode:
        return
    log.info("The trial of %s ended with status %s:\n%s", path, child.returncode, child.stderr)
    if child.returncode == _REFUSED:
        raise ModelError(child.stdout.strip())
    if child.returncode == _KILLED:
        raise ModelError(f"There is too little memory to load {path}. Unload a model or lower the precision.")
    last_words = "".join(child.stderr.strip().splitlines()[-1:]).rpartition("/")[2].strip()
    raise damaged(path, last_words[:200] or f"llama.cpp crashed with status {child.returncode}")


def main() -> None:
    from tokenpace.engine.backends.base import Feed
    from tokenpace.engine.backends.llamacpp.model import LlamaCpp
    from tokenpace.engine.backends.llamacpp.tokenizer import GgufTokenizer

    path, use = Path(sys.argv[1]), sys.argv[2]
    try:
        Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, Linux ends this process
    except OSError:
        log.info("This system ends processes by rules of its own", exc_info=True)
    try:
        if use == "tokenizer":
            tokenizer = GgufTokenizer(path)
            tokenizer.decode(tokenizer.encode(_EVERY_BYTE, add_special_tokens=True))
            tokenizer.decode(list(tokenizer.vocabulary().values()), with_special=True)
        else:
            LlamaCpp(path, "", use_gpu=use == "gpu").step([Feed(0, 0, [0] * 5, keep=5)])
    except TokenpaceError as error:
        print(error, flush=True)
        os._exit(_REFUSED)
    os._exit(0)
