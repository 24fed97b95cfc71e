"""What this installation has, and what is wrong with it."""

import logging
import os
import shutil
from dataclasses import asdict
from typing import Any

from tokenpace.engine.backends.registry import providers
from tokenpace.engine.core.errors import StorageError, TokenpaceError
from tokenpace.engine.core.machine import available_memory, describe_machine, installed_version, library_versions
from tokenpace.engine.core.units import format_size
from tokenpace.engine.engine import Engine

log = logging.getLogger(__name__)

LOW_DISK_BYTES = 2 * 10**9


def diagnose(engine: Engine) -> dict[str, Any]:
    from huggingface_hub import constants

    problems = [*_library_problems(), *engine.presets.load().problems]
    try:
        runs = engine.history.count()
    except StorageError as error:
        log.info("The history cannot be read", exc_info=True)
        runs = None
        problems.append(str(error))
    else:
        problems += filter(None, [engine.storage.notice])
    existing = next(folder for folder in (engine.home, *engine.home.parents) if folder.exists())
    free_disk = shutil.disk_usage(existing).free
    if not os.access(existing, os.W_OK):
        problems.append(f"{engine.home} cannot be written. Change its permissions, or set TOKENPACE_HOME.")
    if free_disk < LOW_DISK_BYTES:
        problems.append(f"Only {format_size(free_disk)} of disk is free for converted models.")
    endpoints = []
    for name, endpoint in engine.router.endpoints.items():
        try:
            models = engine.router.models(name)
        except TokenpaceError as error:
            log.info("The endpoint %s did not list its models", name, exc_info=True)
            models = None
            problems.append(str(error))
        key_env = endpoint.key_env if endpoint.key else None
        endpoints.append({"name": name, "url": endpoint.url, "key_env": key_env, "models": models})
    return {
        "machine": describe_machine(),
        "available_memory_bytes": available_memory(),
        "memory_budget_bytes": engine.models.memory_budget,
        "free_disk_bytes": free_disk,
        "devices": [{**asdict(device), "precisions": device.precisions} for device in engine.devices()],
        "endpoints": endpoints,
        "versions": library_versions(),
        "kernels": {provider.name: kernel for provider in providers() if (kernel := provider.describe_kernel())},
        "folders": {
            "data": str(engine.home),
            "history": engine.storage.location,
            "presets": str(engine.presets.folder),
            "downloads": constants.HF_HUB_CACHE,
        },
        "runs": runs,
        "problems": problems,
    }


def _library_problems() -> list[str]:
    missing = [name for name in ("transformers", "gradio") if not installed_version(name)]
    problems = [f"{name} is not installed. Install requirements.txt." for name in missing]
    return problems + [problem for provider in providers() for problem in provider.problems()]
