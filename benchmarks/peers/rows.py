"""The rows of the table: who runs what, and the target."""

from dataclasses import replace
from typing import Any

from benchmarks.common import STORY
from benchmarks.peers.lineup import Lineup
from benchmarks.peers.ours import WithoutModel
from benchmarks.peers.process import Contender
from benchmarks.peers.rounds import FIRST, RATE, Table, Trial, Turn
from benchmarks.peers.task import Task, Unavailable
from tokenpace.engine.backends.processor import vector_flags
from tokenpace.engine.core.policy import API

OURS = "Tokenpace"
WARM_UP_TOKENS = 4
LARGE = 1.5e9  # parameters; a smaller model is not expected to come near the limit
EASY = "Name the twelve months of the year, in order."
SUBJECTS = ("a ferry", "two rivals", "an old map", "winter", "a lost dog", "the last train", "a baker", "a comet")
PEOPLE = "List twenty invented people as a JSON array of objects, each with a name, an age and a city."
_PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "city": {"type": "string"}}
SCHEMA = {
    "type": "array",
    "minItems": 20,
    "items": {"type": "object", "properties": _PERSON, "required": list(_PERSON), "additionalProperties": False},
}


def turn(contender: Contender, task: Task, warm_up: Task | None = None, **options: Any) -> Turn:
    short = warm_up or replace(task, tokens=min(task.tokens, WARM_UP_TOKENS))
    return lambda number: contender.call("run", task if number else short, **options)


class Rows:
    """Each public method is a choice of `--rows`."""

    def __init__(self, lineup: Lineup, table: Table, device: str, precision: str) -> None:
        self._lineup, self._table, self._options = lineup, table, lineup.options
        self._device, self._precision, self._placement = device, precision, f"{device}/{precision}"
        self._ours = lineup.ours(self._placement)

    def decode(self) -> None:
        lineup, task = self._lineup, self._lineup.task(STORY)
        llamas = lineup.llamas(self._precision)
        everyone = {OURS: self._ours, **lineup.openvino_peers(self._precision), **llamas}
        lineup.start(everyone.values())
        turns = {name: turn(contender, task) for name, contender in everyone.items()}
        turns["the limit"] = lambda number: self._ours.call("limit", task)
        trial = self._trial("decode", turns, weight=2)
        if best := trial.best("llama.cpp"):
            try:
                self._check(best, llamas[best])
            except Unavailable as error:
                trial.absent |= {name: str(error) for name in llamas if trial.timings.pop(name, None)}
        self._table.compare(trial, OURS, ["optimum-intel"], 1.15)
        self._table.compare(trial, OURS, ["openvino-genai"], 1)
        if llamas:
            self._table.compare(trial, OURS, ["llama.cpp"], 1)
        self._table.compare(trial, OURS, ["the limit"], 0.7 if lineup.parameters > LARGE else None)
        lineup.close(llamas.values())

    def pytorch(self) -> None:
        task, peer = self._lineup.task(STORY), self._lineup.transformers(self._device, self._precision)
        warm_up = task if self._device != "cpu" else None  # a compiled step must meet every shape first
        trial = self._trial(
            "decode", {OURS: turn(self._ours, task, warm_up), "transformers": turn(peer, task, warm_up)}
        )
        self._table.compare(trial, OURS, ["transformers"], 1.1)
        self._lineup.close([peer])

    def first_token(self) -> None:
        task, peers = self._lineup.task(self._lineup.prose(700), tokens=1), self._lineup.openvino_peers(self._precision)
        turns = {name: turn(contender, task) for name, contender in {OURS: self._ours, **peers}.items()}
        trial = self._trial(f"first token, {len(task.prompt_ids)}-token prompt", turns, FIRST)
        self._table.compare(trial, OURS, ["optimum-intel", "openvino-genai"], 1)
        self._lineup.close(peers.values())

    def next_turn(self) -> None:
        """Each round asks a new question after the same chat, which the warm-up has read."""
        lineup, text = self._lineup, self._lineup.prose(970)
        chat = [text[len(text) * part // 6 : len(text) * (part + 1) // 6] for part in range(6)]
        reusing = lineup.ours(self._placement, copy=1)  # so that the other's runs cannot displace what it holds

        def task(number: int) -> Task:
            return lineup.task(*chat, f"{number}. Which of these passages did you like best, and why?", tokens=1)

        turns: dict[str, Turn] = {
            OURS: lambda number: reusing.call("run", task(number), reuse_key="chat"),
            "without reuse": lambda number: self._ours.call(
                "run", task(number) if number else lineup.task(EASY, tokens=1)
            ),
        }
        trial = self._trial("first token, next turn of a 1,000-token chat", turns, FIRST)
        self._table.compare(trial, OURS, ["without reuse"], 5)
        lineup.close([reusing])

    def shared_prompt(self) -> None:
        """Each request has a new question under one system prompt, which an earlier request has read."""
        lineup, system = self._lineup, self._lineup.prose(480)

        def tasks(number: int) -> list[Task]:
            return [lineup.task(f"{number}. Is it about {subject}?", tokens=1, system=system) for subject in SUBJECTS]

        turns: dict[str, Turn] = {
            OURS: lambda number: self._ours.call("run", tasks(number)[0], reuse_key="api", policy=API),
            "without reuse": lambda number: self._ours.call("run", tasks(number)[0], policy=API),
        }
        trial = self._trial("first token, an API request under a 500-token system prompt", turns, FIRST)
        self._table.compare(trial, OURS, ["without reuse"], 5)
        turns = {
            OURS: lambda number: self._ours.call("batch", tasks(number), "batch"),
            "without reuse": lambda number: self._ours.call("batch", tasks(number) if number else tasks(0)[:1], None),
        }
        trial = self._trial("first token, 8 rows of a batch under that system prompt", turns, FIRST)
        self._table.compare(trial, OURS, ["without reuse"], 5)

    def before(self) -> None:
        """This checkout against the one named with --before."""
        lineup, both = self._lineup, {OURS: self._ours, "before": self._lineup.earlier(self._placement)}
        story, long = lineup.task(STORY), lineup.task(lineup.prose(700), tokens=1)
        visitors = [lineup.task(f"Write a long story about {subject}.") for subject in SUBJECTS]

        def together(contender: Contender) -> Turn:
            return lambda number: contender.call("together", visitors)

        for title, turn_of, measure in (
            ("decode", lambda contender: turn(contender, story), RATE),
            ("first token, 700-token prompt", lambda contender: turn(contender, long), FIRST),
            ("8 visitors at once, in total", together, RATE),
        ):
            trial = self._trial(title, {name: turn_of(contender) for name, contender in both.items()}, measure)
            self._table.compare(trial, OURS, ["before"], None)
        lineup.close([both["before"]])

    def speculation(self) -> None:
        """Replies may end by themselves: forced past its end, a model repeats itself, which flatters any guessing."""
        lineup, draft = self._lineup, self._options.draft
        copies = self._device == "openvino" and set(self._options.workloads) != {"story"}
        peer = lineup.genai(self._precision, "lookup") if copies else None
        for name, target in self._options.workloads.items():
            task = lineup.task(
                lineup.presets.workload(name).prompt or "", tokens=2 * self._options.tokens, ignore_eos=False
            )
            # Once in full, so that steps of several tokens have been met.
            warm_up = task if name == "edit" else lineup.task(EASY, tokens=WARM_UP_TOKENS)
            turns = {
                OURS: turn(self._ours, task, warm_up, speculate=True),
                "plain decode": turn(self._ours, task, replace(warm_up, tokens=WARM_UP_TOKENS)),
            }
            if draft:
                turns["draft"] = turn(self._ours, task, warm_up, speculate=True, draft=f"{draft}@{self._placement}")
            if peer and name != "story":
                turns["openvino-genai, lookup"] = turn(peer, task, warm_up)
            trial = self._trial(f"speculation, `{name}`", turns)
            self._table.compare(trial, OURS, ["plain decode"], target)
            if "openvino-genai, lookup" in turns:
                self._table.compare(trial, OURS, ["openvino-genai"], 1)
            if draft:
                self._table.compare(trial, "draft", ["plain decode"], 1.3, f", {draft} as draft")
        if peer:
            lineup.close([peer])

    def concurrent(self) -> None:
        self._concurrent(self._placement)

    def _concurrent(self, placement: str) -> None:
        ours = self._lineup.ours(placement)
        prompts = [f"Write a long story about {subject}." for subject in SUBJECTS]
        tasks = [self._lineup.task(prompt, tokens=2 * self._options.tokens) for prompt in prompts]
        short = [replace(task, tokens=WARM_UP_TOKENS) for task in tasks]
        turns: dict[str, Turn] = {
            OURS: lambda number: ours.call("together", tasks if number else short),
            "one visitor": lambda number: ours.call("together", [(tasks if number else short)[number % 8]]),
        }
        trial = self._trial("8 visitors at once, in total", turns, placement=placement)
        self._table.compare(trial, OURS, ["one visitor"], 5 if any("vnni" in flag for flag in vector_flags()) else 3)

    def json_schema(self) -> None:
        task = self._lineup.task(PEOPLE, ignore_eos=False)
        turns = {OURS: turn(self._ours, task, json_schema=SCHEMA), "no schema": turn(self._ours, task)}
        self._table.compare(self._trial("decode under a JSON schema", turns), OURS, ["no schema"], 0.9)

    def own_work(self) -> None:
        task = self._lineup.task(STORY, tokens=4 * self._options.tokens)
        instant = self._lineup.ours(self._placement, WithoutModel)
        trial = self._trial("own work per token", {OURS: lambda number: instant.call("sample", task)})
        self._table.cost(trial, OURS, 0.3)
        self._lineup.close([instant])

    def _trial(
        self, title: str, turns: dict[str, Turn], measure: str = RATE, weight: int = 1, placement: str = ""
    ) -> Trial:
        trial = Trial(f"{title}, `{placement or self._placement}`", measure)
        self._table.trials.append(trial)
        return trial.run(turns, self._options.rounds, weight * self._options.seconds)

    def _check(self, name: str, llama: Contender) -> None:
        task = self._lineup.task(EASY, tokens=24, ignore_eos=False)
        reference = self._ours.call("run", task).token_ids
        share = llama.call("agreement", task.prompt_ids, reference)
        self._table.notes.append(
            f"- {name} picks {share:.0%} of the {len(reference)} tokens of Tokenpace's greedy reply."
        )
