"""The advisor's phrases, which the page and the command share."""

import math
from collections.abc import Callable

from tokenpace.engine.core.target import Target
from tokenpace.engine.core.units import UNKNOWN, count, format_duration, format_rate, format_seconds, format_size
from tokenpace.engine.measures.kl import drift_words, format_kl
from tokenpace.engine.measures.memory import MEMORY_MEANING
from tokenpace.engine.studies.advice.results import Advice, AdviceCandidate
from tokenpace.engine.studies.advice.spec import PROMPT_TOKENS, AdviceRequest
from tokenpace.ui.report.evaluate_tables import notes

PLAN_COLUMNS = ("Option", "To do")
KEY = (
    "Drift is the mean KL divergence, in nats, from each model's own reference: it says what a precision "
    "costs, not which model is better. An option is unbeaten if no other of its model is as good in speed, loss "
    f"and memory, and better in one. Memory is {MEMORY_MEANING}."
)
_STEPS = {
    "speed": "measure speed and memory",
    "quality": "measure quality",
    "memory": "measure memory",
    "threads": "try thread counts",
}


def plan(advice: Advice) -> str:
    waiting = sum(bool(candidate.todo) for candidate in advice.candidates)
    if not waiting:
        return "Nothing needs measuring."
    time = "an unknown time" if advice.needs_s is None else f"roughly {format_duration(advice.needs_s)}"
    disk = {None: "an unknown amount of disk", 0: "no more disk"}.get(advice.needs_disk_bytes)
    disk = disk or f"up to {format_size(advice.needs_disk_bytes)} of disk"
    download = {None: ", plus the time to download", 0: ""}.get(
        advice.needs_download_bytes, f", plus the time to download {format_size(advice.needs_download_bytes)}"
    )
    return f"Measuring {waiting} of {count(len(advice.candidates), 'option')} will take {time} and {disk}{download}."


def plan_rows(advice: Advice) -> list[list[str]]:
    def work(candidate: AdviceCandidate) -> str:
        if candidate.todo:
            return ", ".join(_STEPS.get(step, step) for step in candidate.todo)
        return (
            "nothing: measured before"
            if candidate.reused or not candidate.excluded_by
            else f"nothing: {_excluded(candidate)}"
        )

    return [[candidate.target, work(candidate)] for candidate in advice.candidates]


def table(advice: Advice) -> tuple[list[str], list[list[str]]]:
    """The columns, and a row for each option with the fastest first."""

    def verdict(candidate: AdviceCandidate) -> str:
        several = len({Target.recorded(each.target).model for each in advice.candidates}) > 1
        marks = {
            "recommended": candidate.target == advice.recommended and not (several and advice.best_of_each),
            "best of its model": several and candidate.target in advice.best_of_each.values(),
            "unbeaten": candidate.unbeaten,
            f"with {count(candidate.threads or 0, 'thread')}": bool(candidate.threads),
            "reference": candidate.target == candidate.reference,
            "measured before": candidate.reused,
            "not fully measured": bool(candidate.todo),
            f"excluded: {_excluded(candidate)}": bool(candidate.excluded_by),
        }
        return ", ".join(mark for mark, applies in marks.items() if applies)

    def drift(candidate: AdviceCandidate) -> str:
        kl = candidate.kl_mean
        return UNKNOWN if kl is None else f"{drift_words(kl, candidate.kl_ci95)} ({format_kl(kl)})"

    def share(value: float | None, layout: str) -> str:
        return UNKNOWN if value is None else format(value, layout)

    cells: dict[str, Callable[[AdviceCandidate], str]] = {
        "Option": lambda candidate: candidate.target,
        "Right": lambda candidate: share(candidate.accuracy, ".0%"),
        "Whole reply": lambda candidate: format_seconds(candidate.reply_s),
        "First token": lambda candidate: format_seconds(candidate.ttft_s),
        "Decode": lambda candidate: format_rate(candidate.decode_tps),
        "Drift (KL)": drift,
        "Top-1": lambda candidate: share(candidate.top1_agreement, ".1%"),
        "Memory": lambda candidate: format_size(candidate.memory_bytes),
        "Disk": lambda candidate: format_size(candidate.disk_bytes),
        "Verdict": verdict,
    }
    if advice.evaluation is None:
        del cells["Right"]
    ranked = sorted(advice.candidates, key=lambda candidate: candidate.reply_s or math.inf)
    return list(cells), [[cell(candidate) for cell in cells.values()] for candidate in ranked]


def mix(request: AdviceRequest) -> str:
    own = request.prompts is not None or request.file is not None
    prompt = "your prompts" if own else f"a prompt of {count(request.prompt_tokens or PROMPT_TOKENS, 'token')}"
    users = "one user" if request.users == 1 else f"{request.users} users at once"
    return f"Times are for {prompt}, a reply of {count(request.reply_tokens, 'token')} and {users}."


def automatic(advice: Advice) -> list[str]:
    return [
        f"Where you leave the choice to Tokenpace, it now runs {target}, the fastest that loses no more than int8."
        for target in advice.automatic.values()
    ]


def references(advice: Advice) -> list[str]:
    return list(dict.fromkeys(candidate.reference for candidate in advice.candidates if candidate.reference))


def key(advice: Advice) -> str:
    return KEY + (f" Measured against {', '.join(names)}." if (names := references(advice)) else "")


def warnings(advice: Advice) -> list[str]:
    whose: dict[str, list[str]] = {}
    for candidate in advice.candidates:
        for warning in candidate.warnings:
            whose.setdefault(warning, []).append(candidate.target)
    of_cases = notes(advice.evaluation) if advice.evaluation else []
    return [*advice.warnings, *of_cases, *(f"{', '.join(targets)}: {warning}" for warning, targets in whose.items())]


def _excluded(candidate: AdviceCandidate) -> str:
    return "; ".join(candidate.excluded_by.values())
