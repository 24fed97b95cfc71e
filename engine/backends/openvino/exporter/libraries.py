"""Installs the exporter's own libraries: optimum-intel, and the older transformers that it needs.

Each set is a folder that goes first on the child's path. torch, OpenVINO and the rest are Tokenpace's own.
"""

import hashlib
import os
import shutil
import sys
import sysconfig
from pathlib import Path

from tokenpace.engine.core.environment import environment
from tokenpace.engine.core.errors import StorageError
from tokenpace.engine.core.pip import PipFailed, install_into
from tokenpace.engine.core.stream import Job, locked

USUAL_TRANSFORMERS = "5.5.4"
EXPORTER_TRANSFORMERS = {USUAL_TRANSFORMERS: "1.21.0", "5.2.0": "1.21.0", "5.0.0": "1.21.0", "4.57.6": "0.36.2"}
"""Maps each version of transformers that the exporter uses to the version of huggingface-hub that goes with it."""
_SHARED = (
    *("optimum-intel==2.2.0", "optimum==2.3.0", "tokenizers==0.22.2"),
    *("requests==2.34.2", "urllib3==2.8.1", "charset-normalizer==3.5.3"),
)


def requirements(transformers: str) -> list[str]:
    return [*_SHARED, f"transformers=={transformers}", f"huggingface-hub=={EXPORTER_TRANSFORMERS[transformers]}"]


def libraries_folder(transformers: str) -> Path:
    key = repr((requirements(transformers), sys.implementation.cache_tag, sysconfig.get_platform()))
    return environment().parts_folder / "exporter" / f"{transformers}-{hashlib.sha256(key.encode()).hexdigest()[:10]}"


def install_libraries(job: Job, transformers: str = USUAL_TRANSFORMERS) -> Path:
    """Returns the folder of the exporter's libraries, after installing them if need be. It is whole or absent."""
    folder = libraries_folder(transformers)
    if folder.is_dir():
        return folder
    try:
        with locked(job, folder.with_name(".lock"), "Waiting for another installation of the exporter to end"):
            if not folder.is_dir():
                job.report("install", f"Installing the OpenVINO exporter with transformers {transformers}, once")
                _install(job, requirements(transformers), folder)
    except PipFailed as error:
        raise PipFailed(
            f"The OpenVINO exporter could not be installed ({error}). It needs a package index, once: check the "
            "network and pip's or uv's settings, and run `tokenpace install openvino`. PyTorch (@cpu) runs without it."
        ) from error
    except OSError as error:
        raise StorageError(
            f"Cannot write to {folder.parent}: {error.strerror}. Free some space there, or set TOKENPACE_PARTS."
        ) from error
    return folder


def _install(job: Job, wanted: list[str], folder: Path) -> None:
    work = folder.with_name(".scratch")
    shutil.rmtree(work, ignore_errors=True)  # left by an installation that was killed
    try:
        install_into(job, work / "libraries", wanted, work)
        (work / "libraries").rename(folder)
    finally:
        shutil.rmtree(work, ignore_errors=True)


def use_libraries(folder: str | Path) -> None:
    """Makes this process import the exporter's libraries. It must not have imported Tokenpace's versions of them."""
    if imported := {"transformers", "tokenizers", "huggingface_hub"} & set(sys.modules):
        raise RuntimeError(f"{min(imported)} was imported before the exporter's own")
    sys.path.insert(0, str(folder))
    # With `kernels`, these versions would fetch and run code that a model's config names.
    sys.modules["kernels"] = None  # type: ignore[assignment]
    os.environ["HF_HUB_OFFLINE"] = "1"
