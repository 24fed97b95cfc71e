"""Runs contenders in paired rounds, and fills a Markdown table with the ratios and their verdicts."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.common import interval, ratio, verdict
from benchmarks.peers.process import Contender
from benchmarks.peers.task import Task, Timing, Unavailable

HEATS, CLEARLY_SLOWER = 2, 1.05  # A peer's setting is dropped if it is this much slower in each of the first rounds.
RATE, FIRST, TOTAL = "tokens_per_s", "first_s", "total_s"
WARM_UP_TOKENS = 4
Turn = Callable[[int], Timing]
"""Runs one contender once, given the round's number. Round 0 is the warm-up."""


def turn(contender: Contender, task: Task, warm_up: Task | None = None, **options: Any) -> Turn:
    """Returns a turn that runs the task. By default the warm-up is the same task with a shorter reply."""
    short = warm_up or replace(task, tokens=min(task.tokens, WARM_UP_TOKENS))
    return lambda number: contender.call("run", task if number else short, **options)


def turns(contenders: Mapping[str, Contender], task: Task, warm_up: Task | None = None) -> dict[str, Turn]:
    return {name: turn(contender, task, warm_up) for name, contender in contenders.items()}


@dataclass
class Trial:
    """One piece of work that contenders do in turns, round after round.

    Names that differ only after a comma are one peer with different settings, of which the best counts.
    """

    title: str
    measure: str = RATE
    timings: dict[str, list[Timing]] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)
    dropped: dict[str, list[Timing]] = field(default_factory=dict)

    def run(self, turns: Mapping[str, Turn], rounds: int) -> "Trial":
        print(f"{time.strftime('%X')} {self.title}…", file=sys.stderr)
        self.timings = {name: [] for name in turns}
        self._round(turns, 0)
        for number in range(1, rounds + 1):
            self._round(turns, number)
            if number == HEATS:
                self._drop_slower_settings()
        return self

    def values(self, name: str) -> list[float]:
        return [getattr(timing, self.measure) for timing in self.timings[name]]

    def speeds(self, name: str) -> list[float]:
        return [value if self.measure == RATE else 1 / value for value in self.values(name)]

    def best(self, *peers: str) -> str | None:
        names = [name for name in self.timings if name.partition(",")[0] in peers]
        return max(names, key=lambda name: statistics.geometric_mean(self.speeds(name)), default=None)

    def _round(self, turns: Mapping[str, Turn], number: int) -> None:
        for name in list(self.timings)[:: 1 if number % 2 else -1]:  # there and back, so that drift cancels
            try:
                timing = turns[name](number)
                if number and getattr(timing, self.measure) is None:
                    raise Unavailable("failed: its reply was too short to time")
            except Unavailable as error:
                print(f"  {name}: {error}", file=sys.stderr)
                self.absent[name] = str(error)
                del self.timings[name]
            else:
                self.timings[name] += [timing] if number else []

    def _drop_slower_settings(self) -> None:
        for name in list(self.timings):
            best = self.best(name.partition(",")[0]) or name
            if all(a > b * CLEARLY_SLOWER for a, b in zip(self.speeds(best), self.speeds(name), strict=True)):
                self.dropped[name] = self.timings.pop(name)


class Table:
    HEAD = ("measure", "Tokenpace", "against", "times as fast (95% interval)", "rounds", "target", "verdict")

    def __init__(self) -> None:
        self.trials: list[Trial] = []
        self.rows: list[Sequence[str]] = []
        self.notes: list[str] = []

    def compare(self, trial: Trial, ours: str, peers: Sequence[str], target: float | None, label: str = "") -> None:
        """Adds a row for `ours` against the best of the peers. No target is met if one is absent or handicapped."""
        title, other = trial.title + label, trial.best(*peers)
        wanted = "" if target is None else f"{target:.2f}"
        absent = {name.partition(",")[0]: why for name, why in trial.absent.items()}
        reasons = "; ".join(f"{name} {absent[name]}" for name in (ours, *peers) if name in absent)
        if other is None or ours not in trial.timings:
            self.rows.append((title, "", reasons, "", "", wanted, "not measured"))
            return
        reasons = "; ".join(filter(None, (trial.timings[other][0].facts.get("handicap"), reasons)))
        mine, theirs = trial.speeds(ours), trial.speeds(other)
        decided = "" if target is None else verdict([a / b for a, b in zip(mine, theirs, strict=True)], target)
        against = f"{other}: {_figure(trial, other)}" + (f"; {reasons}" if reasons else "")
        decided = "undecided" if reasons and decided == "met" else decided
        self.rows.append((title, _figure(trial, ours), against, ratio(mine, theirs), str(len(mine)), wanted, decided))

    def at_most(self, title: str, value: float, limit: float, form: str, against: float | None = None) -> None:
        """Adds a row for a figure that does not vary from round to round."""
        other, wanted = "" if against is None else form.format(against), f"at most {form.format(limit)}"
        self.rows.append((title, form.format(value), other, "", "", wanted, "met" if value <= limit else "missed"))

    def cost(self, trial: Trial, ours: str, target_ms: float) -> None:
        wanted = f"under {target_ms} ms"
        if ours in trial.absent:
            self.rows.append((trial.title, "", trial.absent[ours], "", "", wanted, "not measured"))
            return
        costs = [1000 / rate for rate in trial.values(ours)]
        title = f"{trial.title}, vocabulary of {trial.timings[ours][0].facts['vocabulary']:,}"
        figure = "{:.3f} ms ({:.3f} to {:.3f})".format(*interval(costs))
        self.rows.append((title, figure, "", "", str(len(costs)), wanted, verdict(costs, target_ms, at_most=True)))

    def __str__(self) -> str:
        rows = (self.HEAD, ["---"] * len(self.HEAD), *self.rows)
        lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows]
        return "\n".join([*lines, "", *self.notes])


def _figure(trial: Trial, name: str) -> str:
    mean, facts = statistics.geometric_mean(trial.values(name)), [timing.facts for timing in trial.timings[name]]
    text = f"{mean:.1f} tokens/s" if trial.measure == RATE else f"{1000 * mean:,.0f} ms"
    if guessed := sum(fact.get("guessed", 0) for fact in facts):
        text += f", {sum(fact.get('accepted', 0) for fact in facts) / guessed:.0%} of proposals accepted"
    if written := facts[-1].get("written"):
        text += f", {written:.0f} tokens"
    if facts[-1].get("cached_tokens") and trial.measure == FIRST:
        text += f", {facts[-1]['cached_tokens']:,} of {facts[-1]['prompt_tokens']:,} tokens reused"
    return text
