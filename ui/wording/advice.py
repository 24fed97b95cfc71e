"""The advisor's phrases, which the page and the command share."""

from tokenpace.engine.core.units import UNKNOWN, count, format_duration, format_rate, format_seconds, format_size
from tokenpace.engine.studies.advice.spec import Advice, AdviceCandidate
from tokenpace.engine.studies.footprint import MEMORY_MEANING
from tokenpace.engine.studies.quality.drift import format_kl

PLAN_COLUMNS = ("Option", "To do")
COLUMNS = ("Option", "Decode", "First token", "Quality loss, KL", "Top-1", "Memory", "Disk", "Verdict")
KEY = (
    "Quality loss is the mean KL divergence, in nats, from each model's own reference: it says what a precision "
    "costs, not which model is better. An option is unbeaten if no other of its model is as good in speed, loss "
    f"and memory, and better in one. Memory is {MEMORY_MEANING}."
)
_STEPS = {"speed": "measure speed and memory", "quality": "measure quality", "memory": "measure memory"}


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
        return "nothing: measured before" if candidate.measured else f"nothing: {_excluded(candidate)}"

    return [[candidate.target, work(candidate)] for candidate in advice.candidates]


def rows(advice: Advice) -> list[list[str]]:
    def verdict(candidate: AdviceCandidate) -> str:
        marks = {
            "recommended": candidate.target == advice.recommended,
            "unbeaten": candidate.unbeaten,
            "reference": candidate.target == candidate.reference,
            "measured before": candidate.reused,
            "not fully measured": bool(candidate.todo),
            f"excluded: {_excluded(candidate)}": bool(candidate.excluded_by),
        }
        return ", ".join(mark for mark, applies in marks.items() if applies)

    return [
        [
            candidate.target,
            format_rate(candidate.decode_tps),
            format_seconds(candidate.ttft_s),
            UNKNOWN if candidate.kl_mean is None else format_kl(candidate.kl_mean),
            UNKNOWN if candidate.top1_agreement is None else f"{candidate.top1_agreement:.1%}",
            format_size(candidate.memory_bytes),
            format_size(candidate.disk_bytes),
            verdict(candidate),
        ]
        for candidate in sorted(advice.candidates, key=lambda candidate: -(candidate.decode_tps or 0))
    ]


def key(advice: Advice) -> str:
    references = dict.fromkeys(candidate.reference for candidate in advice.candidates if candidate.reference)
    return KEY + (f" Measured against {', '.join(references)}." if references else "")


def warnings(advice: Advice) -> list[str]:
    whose: dict[str, list[str]] = {}
    for candidate in advice.candidates:
        for warning in candidate.warnings:
            whose.setdefault(warning, []).append(candidate.target)
    return [*advice.warnings, *(f"{', '.join(targets)}: {warning}" for warning, targets in whose.items())]


def _excluded(candidate: AdviceCandidate) -> str:
    return "; ".join(candidate.excluded_by.values())
