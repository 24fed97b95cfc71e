"""The rows that time Tokenpace with and without one of its own features, on any device."""

import itertools

from benchmarks.common import STORY
from benchmarks.peers.lineup import Lineup
from benchmarks.peers.ours import WithoutModel
from benchmarks.peers.rounds import FIRST, TOTAL, Table, Turn, turn
from benchmarks.peers.rows import EASY, OURS, SUBJECTS, Rows
from benchmarks.peers.task import Task
from tokenpace.engine.core.policy import API

SPECULATION_TARGETS = {"edit": 1.7, "extract": 1.7, "story": 0.97}
_THINGS = ("card", "refund", "transfer", "password", "invoice", "parcel", "account", "loan", "app", "address", "plan")
_TROUBLES = ("missing", "delayed", "declined", "fee_question", "change_request", "cancel", "not_working")
LABELS = [f"{thing}_{trouble}" for trouble, thing in itertools.product(_TROUBLES, _THINGS)]
MESSAGES = [
    "Where is my new card? It was sent two weeks ago.",
    "I returned the shoes and have still not got my money back.",
    "The money that I sent to my sister on Friday never arrived.",
    "I cannot remember my password and the reset link does nothing.",
    "Why is there an extra charge on this month's invoice?",
    "Please stop my plan at the end of the month.",
]


class OwnRows(Rows):
    """These run on the device and in the precision that `--on` names."""

    def __init__(self, lineup: Lineup, table: Table) -> None:
        super().__init__(lineup, table)
        self._placement = self._options.on
        self._ours = lineup.ours(self._placement)

    def choice(self) -> None:
        rounds: dict[str, Turn] = {
            OURS: lambda number: self._ours.call("choose", MESSAGES, LABELS),
            "4 labels": lambda number: self._ours.call("choose", MESSAGES, LABELS[:4]),
        }
        trial = self._trial(f"`{self._placement}`, `choice` among {len(LABELS)} labels", rounds, 3, TOTAL)
        self._table.compare(trial, OURS, ["4 labels"], 1 / 3)

    def next_turn(self) -> None:
        """Each round asks a new question after the same chat, which the warm-up has read."""
        lineup, text = self._lineup, self._lineup.prose(970)
        chat = [text[len(text) * part // 6 : len(text) * (part + 1) // 6] for part in range(6)]

        def task(number: int) -> Task:
            return lineup.task(*chat, f"{number}. Which of these passages did you like best, and why?", tokens=1)

        rounds: dict[str, Turn] = {
            OURS: lambda number: self._ours.call("run", task(number), reuse_key="chat"),
            "without reuse": lambda number: self._ours.call(
                "run", task(number) if number else lineup.task(EASY, tokens=1)
            ),
        }
        trial = self._trial(
            f"`{self._placement}`, first token in the next turn of a 1,000-token chat", rounds, 3, FIRST
        )
        self._table.compare(trial, OURS, ["without reuse"], 5)

    def shared_prompt(self) -> None:
        """Each request has a new question under one system prompt, which an earlier request has read."""
        lineup, system, ours = self._lineup, self._lineup.prose(480), self._ours

        def tasks(number: int) -> list[Task]:
            return [lineup.task(f"{number}. Is it about {subject}?", tokens=1, system=system) for subject in SUBJECTS]

        by_api: dict[str, Turn] = {
            OURS: lambda number: ours.call("run", tasks(number)[0], reuse_key="api", policy=API),
            "without reuse": lambda number: ours.call("run", tasks(number)[0], policy=API),
        }
        in_batch: dict[str, Turn] = {
            OURS: lambda number: ours.call("batch", tasks(number), "batch"),
            "without reuse": lambda number: ours.call("batch", tasks(number) if number else tasks(0)[:1], None),
        }
        for name, rounds in (("an API request", by_api), ("8 rows of a batch", in_batch)):
            title = f"`{self._placement}`, first token of {name} under a 500-token system prompt"
            self._table.compare(self._trial(title, rounds, 3, FIRST), OURS, ["without reuse"], 5)

    def speculation(self) -> None:
        """Replies may end by themselves: forced past its end, a model repeats itself, which flatters speculation."""
        lineup, draft = self._lineup, self._options.draft
        for name in self._options.workloads:
            prompt = lineup.presets.workload(name).prompt or ""
            task = lineup.task(prompt, tokens=2 * self._options.tokens, ignore_eos=False)
            rounds = {OURS: turn(self._ours, task, speculate=True), "plain decode": turn(self._ours, task)}
            if draft:
                rounds["draft"] = turn(self._ours, task, speculate=True, draft=draft)
            trial = self._trial(f"`{self._placement}`, speculation in `{name}`", rounds, 4)
            self._table.compare(trial, OURS, ["plain decode"], SPECULATION_TARGETS[name])
            if draft:
                self._table.compare(trial, "draft", ["plain decode"], 1.3, f", with {draft} as the draft")

    def concurrent(self) -> None:
        tasks = self._visitors()
        rounds = {OURS: self._together(self._ours, tasks), "one visitor": self._together(self._ours, tasks[:1])}
        trial = self._trial(f"`{self._placement}`, 8 visitors' total rate", rounds, 4)
        self._table.compare(trial, OURS, ["one visitor"], None)

    def own_work(self) -> None:
        task = self._lineup.task(STORY, tokens=4 * self._options.tokens)
        instant = self._lineup.ours(self._placement, WithoutModel)
        self._table.cost(
            self._trial("own work per token", {OURS: lambda number: instant.call("sample", task)}, 10), OURS, 0.3
        )
        instant.close()

    def pytorch(self) -> None:
        """This runs in fp32 on the CPU, unless `--on` names one of PyTorch's devices."""
        placement = self._placement if self._placement.startswith(("cpu", "cuda")) else "cpu/fp32"
        task, peer = self._lineup.task(STORY), self._lineup.transformers(*placement.split("/"))
        warm_up = None if placement.startswith("cpu") else task  # A compiled step must meet every shape first.
        rounds = {OURS: turn(self._lineup.ours(placement), task, warm_up), "transformers": turn(peer, task, warm_up)}
        self._table.compare(self._trial(f"`{placement}` decode", rounds, 4), OURS, ["transformers"], 1.1)
        peer.close()
