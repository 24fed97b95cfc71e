"""The child's side: reads one task from standard input, and reports on standard output as JSON lines."""

import contextlib
import errno
import json
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenpace.engine.backends.openvino.exports import MODEL_BIN, MODEL_XML
from tokenpace.engine.core.errors import InputError, TokenpaceError, brief
from tokenpace.engine.core.units import format_size
from tokenpace.engine.models.hub import hub_errors

Report = Callable[[str, float | None], None]


def download(report: Report, name: str, revision: str, files: list[str]) -> None:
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


def export(report: Report, source: str, output: str, dtype: str, trust_remote_code: bool, label: str) -> None:
    report(f"{label}: starting the exporter", None)
    from optimum.exporters.openvino import main_export
    from optimum.intel import OVConfig

    from tokenpace.engine.backends.pytorch.model import load_weights
    from tokenpace.engine.models.loading import explain_load_failure

    try:  # the exporter accepts a checkpoint with weights missing
        load_weights(Path(source), trust_remote_code, dtype="auto")
    except Exception as error:
        raise explain_load_failure(source, error) from None
    report(f"{label}: tracing the model", None)
    main_export(
        source,
        output,
        task="text-generation-with-past",
        library_name="transformers",
        ov_config=OVConfig(dtype=dtype),  # without this, a large model is quantised unasked
        trust_remote_code=trust_remote_code,
        local_files_only=True,
        model_loading_kwargs={"weights_only": True},
    )


def compress(report: Report, source: str, output: str, options: dict[str, Any], label: str) -> None:
    from tokenpace.engine.backends.openvino.compression import compress_weights

    shutil.copytree(source, output, ignore=shutil.ignore_patterns(MODEL_XML, MODEL_BIN))
    compress_weights(Path(source), Path(output), options, lambda text: report(f"{label}: {text}", None))


_TASKS: dict[str, Callable[..., None]] = {"download": download, "export": export, "compress": compress}


def main() -> None:
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print to standard output

    def send(**message: Any) -> None:
        print(json.dumps(message), file=channel, flush=True)

    task = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with contextlib.suppress(OSError):  # if memory runs out, Linux should end this process and no other
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        _TASKS[task.pop("task")](lambda text, fraction: send(progress=text, fraction=fraction), **task)
    except Exception as error:
        kind, message = _explain(error)
        send(kind=kind, error=message)
    else:
        send(done=True)
    os._exit(0)


def _exit_with_parent() -> None:
    while os.read(0, 1024):
        pass
    os._exit(1)


def _explain(error: Exception) -> tuple[str, str]:
    if isinstance(error, TokenpaceError):
        return "input" if isinstance(error, InputError) else "model", str(error)
    if isinstance(error, MemoryError):
        return (
            "model",
            "There is too little memory. Unload models, close other programs or choose a smaller model.",
        )
    # OpenVINO writes through C++ streams, which report a full disk without its name.
    no_room = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    if no_room or any(sign in str(error) for sign in ("No space left", "iostream error")):
        return "model", "The disk is full. Free some space, or move TOKENPACE_HOME or HF_HOME, and try again."
    return "library", brief(error)
