"""Turning a model's weights into an OpenVINO model, once."""

import shutil
import threading
from pathlib import Path
from typing import Any

from tokenpace.engine.core.environment import environment
from tokenpace.engine.core.errors import ModelError, StorageError
from tokenpace.engine.core.machine import available_memory
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.units import format_size
from tokenpace.engine.models.child import TaskFailed, run_in_child
from tokenpace.engine.models.memory import weight_bytes
from tokenpace.engine.models.source import Source
from tokenpace.engine.models.store import Conversion, ModelStore

RECIPES: dict[str, dict[str, Any]] = {
    "fp32": {},
    "fp16": {},
    "int8": {"mode": "int8_asym"},
    "int4": {"mode": "int4_asym", "group_size": 64, "ratio": 0.8, "awq": True},  # measured in docs/comparing.md
}
CALIBRATION = {"calibration": "calibration", "scale_estimation": True}
# Calibrating runs the model in fp16, and those who need int4 for a large model lack the memory for that.
MAX_CALIBRATED_PARAMETERS = 10**9
MEMORY_CAP_SHARE = 0.9


def conversion_of(source: Source, precision: str) -> Conversion:
    calibrated = precision == "int4" and 0 < (source.parameters or 0) <= MAX_CALIBRATED_PARAMETERS
    return Conversion(source.name, source.revision, precision, RECIPES[precision] | (CALIBRATION if calibrated else {}))


class Converter:
    def __init__(self, store: ModelStore, trust_remote_code: bool) -> None:
        self._store = store
        self._trust_remote_code = trust_remote_code
        self.busy = threading.Event()

    def convert(self, job: Job, source: Source, weights: Path, precision: str) -> Path:
        conversion = conversion_of(source, precision)
        try:
            with self._store.workspace(job) as workspace:
                if folder := self._store.find(conversion):  # made while this one waited
                    return folder
                self.busy.set()
                try:
                    built = self._build(job, source, weights, conversion, workspace)
                finally:
                    self.busy.clear()
                return self._store.publish(conversion, built)
        except TaskFailed as error:
            raise TaskFailed(
                f"{source.name} could not be converted for OpenVINO ({error}). Try it on PyTorch, with @cpu."
            ) from None
        except OSError as error:
            raise StorageError(
                f"Cannot write to {self._store.folder}: {error.strerror}. Free some space, or move TOKENPACE_HOME."
            ) from None

    def _build(self, job: Job, source: Source, weights: Path, conversion: Conversion, workspace: Path) -> Path:
        dtype = "fp32" if conversion.precision == "fp32" else "fp16"
        exported = self._store.find(conversion_of(source, dtype))
        self._check_disk(source, {conversion.precision} | (set() if exported else {dtype}))
        label = f"Converting {Path(source.name).name} to OpenVINO {conversion.precision}, once"

        def run(**task: Any) -> None:
            cap = int(available_memory() * MEMORY_CAP_SHARE)
            run_in_child(job, "convert", {**task, "label": label}, cap, environment().convert_timeout)

        # Two processes, so that torch's copy of the weights is gone before compression starts.
        if exported is None:
            exported = workspace / "exported"
            run(
                task="export",
                source=str(weights),
                output=str(exported),
                dtype=dtype,
                trust_remote_code=self._trust_remote_code,
            )
        if not conversion.options:
            return exported
        run(
            task="compress",
            source=str(exported),
            output=str(workspace / "compressed"),
            options=conversion.options,
        )
        return workspace / "compressed"

    def _check_disk(self, source: Source, precisions: set[str]) -> None:
        needed = sum(weight_bytes(source, precision) or 0 for precision in precisions)
        free = shutil.disk_usage(self._store.folder).free
        if needed > free:
            raise ModelError(
                f"The conversion needs about {format_size(needed)} of disk, and {self._store.folder} has "
                f"{format_size(free)} free. Free some space, or move TOKENPACE_HOME."
            )
