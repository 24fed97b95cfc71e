"""Tunes each public task with no flag but its name, and holds the saved task to its targets on the test file.

    python -m benchmarks.tasks FOLDER [--only weather]

FOLDER has NAME-train and NAME-test for banking10 and banking77 (CSV: text, label) and weather (JSONL: text, expected).
"""

import argparse
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import jsonschema

from benchmarks.common import print_setup
from tokenpace import Engine, EvalRequest, EvalRow, TuneRequest

_LIMITS = ("p95 seconds", "memory MB", "minutes to tune")
_CLASSIFIER = {"p95 seconds": 0.05, "memory MB": 500, "minutes to tune": 10}
TARGETS = {
    "banking10": {"accuracy": 0.92, **_CLASSIFIER},
    "banking77": {"accuracy": 0.87, "surer half": 0.98, **_CLASSIFIER},
    "weather": {"accuracy": 0.70, "field F1": 0.85, "valid": 1, "p95 seconds": 1.5, "memory MB": 1200}
    | {"minutes to tune": 10},
}


@dataclass(frozen=True)
class Finding:
    measure: str
    value: float | None
    target: float

    @property
    def met(self) -> bool:
        if self.value is None:
            return False
        return self.value <= self.target if self.measure in _LIMITS else self.value >= self.target


def measure(engine: Engine, name: str, train: Path, test: Path) -> list[Finding]:
    tuned = engine.tune(TuneRequest(name=f"benchmark-{name}", file=train, overwrite=True))
    print(f"{name}: {tuned.reason}", *(f"  {step.name}: {step.state}. {step.note}" for step in tuned.plan), sep="\n")
    if tuned.loss:
        print(f"  The adapter made {tuned.loss[-1][0]:.1f} passes over its cases.", flush=True)
    figures: dict[str, float | None] = {"minutes to tune": tuned.seconds / 60}
    if tuned.task:
        (row,) = engine.evaluate(EvalRequest(targets=tuned.task, file=test, fresh=True)).rows
        print(f"  On {test.name}: {row.passed} of {row.total}.", *row.warnings)
        figures |= _figures(row, engine.tasks.get(tuned.task).method.settings.json_schema)
    return [Finding(name, figures.get(name), target) for name, target in TARGETS[name].items()]


def _figures(row: EvalRow, schema: dict[str, object] | None) -> dict[str, float | None]:
    surer = sorted(row.cases, key=lambda case: -(case.confidence or 0))[: len(row.cases) // 2]
    return {
        "accuracy": row.accuracy,
        "surer half": sum(bool(case.passed) for case in surer) / len(surer),
        "field F1": row.field_f1,
        "valid": sum(_is_valid(case.reply, schema) for case in row.cases) / len(row.cases) if schema else None,
        "p95 seconds": row.p95_s,
        "memory MB": row.process_memory_bytes and row.process_memory_bytes / 1e6,
    }


def _is_valid(reply: str, schema: dict[str, object]) -> bool:
    try:
        return jsonschema.Draft202012Validator(schema).is_valid(json.loads(reply))
    except ValueError:
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", action="append", choices=TARGETS)
    arguments, all_met = parser.parse_args(), True
    print_setup()
    for name in arguments.only or TARGETS:
        files = [next(arguments.folder.glob(f"{name}-{part}.*"), None) for part in ("train", "test")]
        if not (files[0] and files[1]):
            parser.error(f"{arguments.folder} lacks {name}-train or {name}-test.")
        with Engine() as engine:
            findings = measure(engine, name, files[0], files[1])
        for each in findings:
            value = "not measured" if each.value is None else f"{each.value:.3f}"
            print(f"  {each.measure}: {value}, target {each.target:g}: {'met' if each.met else 'MISSED'}", flush=True)
        all_met &= all(each.met for each in findings)
    sys.exit(0 if all_met else 1)


if __name__ == "__main__":
    main()
