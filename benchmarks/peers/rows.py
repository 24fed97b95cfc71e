"""The rows in which Tokenpace meets its peers: who runs what, for how many rounds, and the target."""

from dataclasses import replace

import numpy as np

from benchmarks.common import STORY
from benchmarks.peers.lineup import Lineup
from benchmarks.peers.process import Contender, busy_process
from benchmarks.peers.rounds import FIRST, RATE, TOTAL, Table, Trial, Turn, turn, turns
from benchmarks.peers.task import Task, Timing, Unavailable
from tokenpace.engine.decoding.scoring import log_probabilities

OURS, LLAMA, GENAI, OPTIMUM = "Tokenpace", "llama-server", "openvino-genai", "optimum-intel"
INT8, INT4, Q4 = "openvino/int8", "openvino/int4", "llamacpp/q4_0"
EASY = "Name the twelve months of the year, in order."
SUBJECTS = ("a ferry", "two rivals", "an old map", "winter", "a lost dog", "the last train", "a baker", "a comet")
ORDERS = (
    "Hello, this is Marta Lindqvist. Please send 3 desk lamps to Malmo, and hurry, the office opens on Monday.",
    "Kwame Boateng here. I would like 12 notebooks delivered to Kumasi. Any time next month is fine.",
    "Could you ship 2 garden chairs to Porto for Rui Carvalho? It is urgent.",
)
_TEXT = {"type": "string", "maxLength": 40}
_ORDER = {"customer_name": _TEXT, "product": _TEXT, "quantity": {"type": "integer"}, "delivery_city": _TEXT}
_ORDER |= {"is_urgent": {"type": "boolean"}}
ORDER_SCHEMA = {"type": "object", "properties": _ORDER, "required": list(_ORDER), "additionalProperties": False}
MEMORY_TARGET_MB, KL_TARGET = 700, 1.05


class Rows:
    """Each public method of a subclass is a choice of `--rows`."""

    def __init__(self, lineup: Lineup, table: Table) -> None:
        self._lineup, self._table, self._options = lineup, table, lineup.options

    def _trial(self, title: str, turns: dict[str, Turn], rounds: int, measure: str = RATE) -> Trial:
        self._table.trials.append(trial := Trial(title, measure))
        return trial.run(turns, self._options.rounds or rounds)

    def _visitors(self) -> list[Task]:
        tokens = 2 * self._options.tokens
        return [self._lineup.task(f"Write a long story about {subject}.", tokens=tokens) for subject in SUBJECTS]

    def _together(self, contender: Contender, tasks: list[Task]) -> Turn:
        warm_up = [replace(task, tokens=2) for task in tasks]
        return lambda number: contender.call("together", tasks if number else warm_up)


class PeerRows(Rows):
    """These compare runtimes on the CPU. Our int4 stands against q4_0, which loses more, as `int4-kl` shows."""

    def int4_decode(self) -> None:
        """The long prompt is read once and then reused, so that many rounds can time the decoding after it."""
        contenders = self._in_four_bits()
        for length, target, rounds in ((64, 1.05, 16), (1000, 1.25, 12)):
            task = replace(self._lineup.task(self._lineup.prose(length)), reuses_prompt=True)
            trial = self._trial(f"int4 decode after {length:,} tokens", turns(contenders, task, task), rounds)
            self._table.compare(trial, OURS, [LLAMA], target)
        if best := trial.best(LLAMA):
            self._check_file(best, contenders[best], contenders[OURS])

    def int4_prompt(self) -> None:
        task = self._lineup.task(self._lineup.prose(256), tokens=1)
        trial = self._trial("int4 reading a 256-token prompt", turns(self._in_four_bits(), task, task), 14, FIRST)
        self._table.compare(trial, OURS, [LLAMA], 2.2)

    def int8_decode(self) -> None:
        lineup, task, ours = self._lineup, self._lineup.task(STORY), self._lineup.ours(INT8)
        contenders = lineup.start({OURS: ours, **lineup.genais("int8")})
        limit: dict[str, Turn] = {"the memory's bandwidth": lambda number: ours.call("limit", task)}
        trial = self._trial("int8 decode", turns(contenders, task) | limit, 8)
        self._table.compare(trial, OURS, [GENAI], 1.35)
        self._table.compare(trial, OURS, list(limit), 0.7)

    def int8_prompt(self) -> None:
        lineup, task = self._lineup, self._lineup.task(self._lineup.prose(256), tokens=1)
        contenders = lineup.start({OURS: lineup.ours(INT8), **lineup.genais("int8")})
        trial = self._trial("int8 first token after 256", turns(contenders, task, task), 8, FIRST)
        self._table.compare(trial, OURS, [GENAI], 1.5)

    def visitors(self) -> None:
        lineup, tasks = self._lineup, self._visitors()
        contenders = lineup.start({OURS: lineup.ours(INT4), **lineup.llamas("q4_0", slots=len(tasks))})
        rounds = {name: self._together(contender, tasks) for name, contender in contenders.items()}
        self._table.compare(self._trial("int4, 8 visitors' total rate", rounds, 5), OURS, [LLAMA], 1.8)

    def whole_reply(self) -> None:
        """Each peer stands against our fastest precision that loses no more than it does."""
        lineup, task = self._lineup, self._lineup.task(self._lineup.prose(1000), tokens=4 * self._options.tokens)
        warm_up, title = lineup.task(lineup.prose(64), tokens=2), f"a whole reply, 1,000 in and {task.tokens} out"
        trial = self._trial(f"int4, {title}", turns(self._in_four_bits(), task, warm_up), 4, TOTAL)
        self._table.compare(trial, OURS, [LLAMA], 1.4)
        peers = {**lineup.llamas("q8_0"), **lineup.genais("int8"), OPTIMUM: lineup.optimum("int8")}
        contenders = lineup.start({OURS: lineup.ours(INT8), **peers})
        trial = self._trial(f"int8, {title}", turns(contenders, task, warm_up), 4, TOTAL)
        for peer in (LLAMA, GENAI, OPTIMUM):
            self._table.compare(trial, OURS, [peer], 1.4)
        self._table.compare(replace(trial, title="int8 first token after 1,000", measure=FIRST), OURS, [GENAI], 1.5)

    def json_extraction(self) -> None:
        """Both read each prompt whole and run with their defaults, so Tokenpace speculates and recalls no reply."""
        prompts = [f"Extract the order from this message as JSON.\n\n{order}" for order in ORDERS]
        tasks = [replace(self._lineup.task(text, tokens=96, ignore_eos=False), schema=ORDER_SCHEMA) for text in prompts]

        def extract(name: str, contender: Contender) -> Turn:
            def all_orders(number: int) -> Timing:
                options = {"speculate": None} if name == OURS else {}
                timings = [contender.call("run", task, **options) for task in (tasks if number else tasks[:1])]
                ids = [token for timing in timings for token in timing.token_ids]
                total_s = sum(timing.total_s for timing in timings) / len(timings)
                return Timing(None, None, ids, timings[0].facts | {"written": len(ids) / len(timings)}, total_s)

            return all_orders

        rounds = {name: extract(name, contender) for name, contender in self._in_four_bits().items()}
        trial = self._trial("int4, JSON extraction under a schema", rounds, 6, TOTAL)
        self._table.compare(trial, OURS, [LLAMA], 2)

    def busy(self) -> None:
        """Beside one busy process, a runtime that slows down in proportion loses one core's share at most."""
        lineup, threads = self._lineup, self._options.threads
        task = replace(lineup.task(STORY), reuses_prompt=True)

        def beside_busy(timed: Turn) -> Turn:
            def run(number: int) -> Timing:
                with busy_process():
                    return timed(number)

            return run

        for placement in (INT4, Q4):
            free = turn(lineup.ours(placement), task)
            trial = self._trial(f"`{placement}` beside a busy process", {OURS: beside_busy(free), "alone": free}, 5)
            self._table.compare(trial, OURS, ["alone"], (threads - 1) / threads)

    def memory(self) -> None:
        fresh = self._lineup.ours(INT8, copy=1)
        fresh.call("run", self._lineup.task(self._lineup.prose(1000)))
        megabytes = fresh.peak_memory() / 1e6
        self._table.at_most(
            "int8, peak process memory with a 1,000-token prompt", megabytes, MEMORY_TARGET_MB, "{:.0f} MB"
        )
        fresh.close()

    def int8_kl(self) -> None:
        self._compare_kl(INT8, None)

    def int4_kl(self) -> None:
        self._compare_kl(INT4, Q4)

    def kernel(self) -> None:
        """The kernel must make nothing slower than OpenVINO's own products, on any processor."""
        lineup = self._lineup
        story, long = lineup.task(STORY), lineup.task(lineup.prose(256), tokens=1)
        for placement in (INT8, INT4):
            both = {OURS: lineup.ours(placement), "OpenVINO's products": lineup.ours(placement, kernels=False)}
            visitors = {name: self._together(contender, self._visitors()) for name, contender in both.items()}
            for title, rounds, measure in (
                ("decode", turns(both, story), RATE),
                ("first token after 256", turns(both, long, long), FIRST),
                ("8 visitors' total rate", visitors, RATE),
            ):
                trial = self._trial(f"`{placement}` {title}", rounds, 5, measure)
                self._table.compare(trial, OURS, ["OpenVINO's products"], 1)

    def gguf(self) -> None:
        """Tokenpace runs llama.cpp too, and must keep up with llama.cpp's own program on the same file and build."""
        lineup = self._lineup
        same = lineup.start({OURS: lineup.ours(Q4), **lineup.llamas("q4_0")})
        trial = self._trial(f"`{Q4}` decode", turns(same, lineup.task(STORY)), 12)
        self._table.compare(trial, OURS, [LLAMA], 0.97)
        long = lineup.task(lineup.prose(256), tokens=1)
        self._table.compare(
            self._trial(f"`{Q4}` first token after 256", turns(same, long), 6, FIRST), OURS, [LLAMA], 0.97
        )

    def lookup(self) -> None:
        """A reply that edits code copies most of its prompt, which each runtime's prompt lookup can propose."""
        lineup = self._lineup
        task = lineup.task(lineup.presets.workload("edit").prompt or "", tokens=128, ignore_eos=False)
        for placement, peers, peer in (
            (INT4, lineup.llama_lookups("q4_0"), LLAMA),
            (INT8, {f"{GENAI}, lookup": lineup.genai("int8", "lookup")}, GENAI),
        ):
            rounds = {OURS: turn(lineup.ours(placement), task, task, speculate=True), **turns(peers, task)}
            self._table.compare(self._trial(f"`{placement}` editing code", rounds, 4), OURS, [peer], 1)

    def _compare_kl(self, placement: str, rival: str | None) -> None:
        """Measures the mean KL from fp32 on 1,000 tokens of prose. Nothing is timed, so the machine may be busy."""
        lineup, ids = self._lineup, self._lineup.task(self._lineup.prose(1000)).prompt_ids

        def read(placement: str, kernels: bool = True) -> np.ndarray:
            logits = (contender := lineup.ours(placement, kernels=kernels)).call("logits", ids)
            contender.close()
            return log_probabilities(logits)

        def mean_kl(placement: str, kernels: bool = True) -> float:
            return float((np.exp(reference) * (reference - read(placement, kernels))).sum(axis=1).mean())

        reference, title = read("cpu/fp32"), f"`{placement}`, mean KL against"
        ours, own = mean_kl(placement), mean_kl(placement, kernels=False)
        self._table.at_most(f"{title} OpenVINO's own products", ours, KL_TARGET * own, "{:.5f}", own)
        if rival:
            self._table.at_most(f"{title} `{rival}`", ours, theirs := mean_kl(rival), "{:.5f}", theirs)

    def _in_four_bits(self) -> dict[str, Contender]:
        return self._lineup.start({OURS: self._lineup.ours(INT4), **self._lineup.llamas("q4_0")})

    def _check_file(self, name: str, llama: Contender, ours: Contender) -> None:
        task = self._lineup.task(EASY, tokens=24, ignore_eos=False)
        reference = ours.call("run", task).token_ids
        try:
            share = llama.call("agreement", task.prompt_ids, reference)
            self._table.notes.append(f"- {name} picks {share:.0%} of the {len(reference)} tokens of our greedy reply.")
        except Unavailable as error:
            self._table.trials[-1].absent[name] = str(error)
            self._table.notes.append(f"- Do not trust the rows of {name}, which {error}.")
