"""Compares the checks `choice` and `exact` with lm-evaluation-harness, on the same cases and the same fp32 model.

The harness needs an environment of its own; name its Python:
python -m benchmarks.evaluate_harness PATH/bin/python
"""

import argparse
import csv
import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.common import MODEL, print_setup
from benchmarks.evaluate import TICKETS
from tokenpace import Engine, EvalRequest, Settings
from tokenpace.engine.datasets.cases import built_in_cases

LABELS = ["account", "billing", "bug", "delivery"]
REPLY_TOKENS = 12


@dataclass(frozen=True)
class SharedTask:
    name: str
    cases: list[dict[str, str]]
    prompt: str
    check: str
    chat: bool


def tasks() -> list[SharedTask]:
    with TICKETS.open(encoding="utf-8", newline="") as file:
        tickets = list(csv.DictReader(file))
    questions = [{"text": case["prompt"], "label": case["expected"]} for case in built_in_cases()]
    team = "Ticket: {{text}}\nWhich team should handle it: account, billing, bug or delivery?"
    return [
        SharedTask("choice_raw", tickets, f"{team}\nTeam:", "choice", chat=False),
        SharedTask("choice_chat", tickets, team, "choice", chat=True),
        SharedTask("exact_raw", questions, "Question: {{text}}\nAnswer:", "exact", chat=False),
        SharedTask("exact_chat", questions, "{{text}}", "exact", chat=True),
    ]


def run_harness(python: str, backend: tuple[str, str], task: SharedTask, folder: Path) -> list[dict[str, Any]]:
    """`backend` is the harness's kind of model, and its arguments."""
    data = folder / "cases.jsonl"
    data.write_text("\n".join(map(json.dumps, task.cases)), encoding="utf-8")
    config: dict[str, Any] = {
        "task": task.name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder)},
        "test_split": "test",
        "doc_to_text": task.prompt,
        "doc_to_target": "{{label}}",
    }
    if task.check == "choice":
        config |= {"output_type": "multiple_choice", "doc_to_choice": LABELS, "metric_list": [{"metric": "acc"}]}
    else:
        config |= {
            "output_type": "generate_until",
            "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": REPLY_TOKENS, "do_sample": False},
            "metric_list": [{"metric": "exact_match", "ignore_case": True, "regexes_to_ignore": [r"^\s+", r"\s+$"]}],
        }
    (folder / "task.yaml").write_text(json.dumps(config), encoding="utf-8")
    command = [python, "-m", "lm_eval", "--model", backend[0], "--model_args", backend[1]]
    command += ["--device", "cpu", "--tasks", task.name, "--include_path", str(folder), "--log_samples"]
    command += ["--output_path", str(folder / "out"), *["--apply_chat_template"] * task.chat]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(done.stderr[-3000:])
    (samples,) = folder.glob("out/*/samples_*.jsonl")
    return sorted(map(json.loads, samples.read_text(encoding="utf-8").splitlines()), key=lambda each: each["doc_id"])


def compare(python: str, model: str, task: SharedTask) -> None:
    with tempfile.TemporaryDirectory() as folder:
        theirs = run_harness(python, ("hf", f"pretrained={model},dtype=float32"), task, Path(folder))
    ranks = task.check == "choice"
    request = EvalRequest(
        targets=f"{model}@cpu/fp32",
        cases=task.cases,
        prompts=task.prompt,
        check=task.check,
        raw=not task.chat,
        settings=Settings() if ranks else Settings(max_tokens=REPLY_TOKENS, stop=("\n", ".")),
        fresh=True,
    )
    with Engine() as engine:
        (row,) = engine.evaluate(request).rows
    pairs, metric = list(zip(row.cases, theirs, strict=True)), "acc" if ranks else "exact_match"
    agreed = sum(ours.passed == bool(sample[metric]) for ours, sample in pairs)
    same = sum(ours.reply.strip() == sample["filtered_resps"][0].strip() for ours, sample in pairs if not ranks)
    detail = "the harness does not score an answer's end" if ranks else f"{same} replies the same"
    scored = sum(sample[metric] for sample in theirs)
    print(f"{task.name}: {row.passed} right here, {scored:.0f} there; {agreed} of {row.total} judged alike; {detail}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("model", nargs="?", default=MODEL)
    options = parser.parse_args()
    print_setup()
    for task in tasks():
        compare(options.python, options.model, task)


if __name__ == "__main__":
    main()
