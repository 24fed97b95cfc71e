"""The rows in which Tokenpace runs llama.cpp too."""

from dataclasses import replace

from benchmarks.common import STORY
from benchmarks.peers.process import Contender
from benchmarks.peers.rounds import FIRST, Turn
from benchmarks.peers.rows import OURS, Rows, turn
from benchmarks.peers.task import Task, Timing

FOUR_BITS = ("q4_0", "iq4_nl")


class AllRows(Rows):
    def gguf(self) -> None:
        """Against llama.cpp's own program, on the same file and build, and against our OpenVINO."""
        lineup, kind = self._lineup, FOUR_BITS[0]
        same = {OURS: lineup.ours(f"llamacpp/{kind}"), **lineup.llamas(kind)}
        others = {f"ours on {other}": lineup.ours(f"llamacpp/{other}") for other in FOUR_BITS[1:]}
        everyone = {**same, **others, f"our {self._placement}": self._ours}
        lineup.start(everyone.values())
        story, long = lineup.task(STORY), lineup.task(lineup.prose(256), tokens=1)
        trial = self._trial("decode", _turns(everyone, story), weight=2, placement=f"llamacpp/{kind}")
        self._table.compare(trial, OURS, ["llama.cpp"], 0.97)
        self._table.compare(trial, trial.best(OURS, *others) or OURS, [f"our {self._placement}"], 1.4, ", or the best")
        trial = self._trial("first token, 256-token prompt", _turns(same, long), FIRST, placement=f"llamacpp/{kind}")
        self._table.compare(trial, OURS, ["llama.cpp"], 0.97)
        lineup.close([*same.values(), *others.values()])

    def gguf_lookup(self) -> None:
        lineup, kind = self._lineup, FOUR_BITS[0]
        task = lineup.task(lineup.presets.workload("edit").prompt or "", tokens=128, ignore_eos=False)
        ours, peers = lineup.ours(f"llamacpp/{kind}"), {**lineup.llamas(kind), **lineup.llama_lookups(kind)}
        turns = {OURS: turn(ours, task, task, speculate=True), **_turns(peers, task)}
        trial = self._trial("prompt lookup, `edit`", turns, placement=f"llamacpp/{kind}")
        self._table.compare(trial, OURS, ["llama.cpp"], 2)
        self._table.compare(trial, OURS, ["llama.cpp's lookup"], 1)
        lineup.close([ours, *peers.values()])

    def gguf_concurrent(self) -> None:
        for placement in ("llamacpp/q8_0", f"llamacpp/{FOUR_BITS[0]}"):
            self._concurrent(placement)
            self._lineup.close([self._lineup.ours(placement)])

    def whole_reply(self) -> None:
        """Our best against each peer's best, among 8-bit weights and then among all. Equal bits lose about as much."""
        lineup, four = self._lineup, FOUR_BITS[0]
        contenders = {
            "ours in 8 bits, OpenVINO": lineup.ours("openvino/int8"),
            "ours in 8 bits, llama.cpp": lineup.ours("llamacpp/q8_0"),
            "ours in 4 bits": lineup.ours(f"llamacpp/{four}"),
            **lineup.openvino_peers("int8"),
            **{name.replace(",", " in 8 bits,", 1): llama for name, llama in lineup.llamas("q8_0").items()},
            **{name.replace(",", " in 4 bits,", 1): llama for name, llama in lineup.llamas(four).items()},
        }
        lineup.start(contenders.values())
        task = lineup.task(lineup.prose(1000), tokens=128)
        turns = {name: _whole(each, task) for name, each in _turns(contenders, task).items()}
        trial = self._trial("a whole reply, 1,000 tokens in and 128 out", turns, FIRST, placement="any")
        exact = trial.best("ours in 8 bits") or OURS
        for peer in ("optimum-intel", "openvino-genai", "llama.cpp in 8 bits"):
            self._table.compare(trial, exact, [peer], 1, f": {exact}")
        best = trial.best("ours in 8 bits", "ours in 4 bits") or OURS
        self._table.compare(trial, best, ["llama.cpp in 8 bits", "llama.cpp in 4 bits"], 1, f": {best}")
        lineup.close(contenders.values())


def _turns(contenders: dict[str, Contender], task: Task) -> dict[str, Turn]:
    return {name: turn(contender, task) for name, contender in contenders.items()}


def _whole(timed: Turn, task: Task) -> Turn:
    """With the time to the last token in place of that to the first."""

    def to_the_end(number: int) -> Timing:
        timing = timed(number)
        if not (timing.first_s and timing.tokens_per_s):
            return replace(timing, first_s=None)
        return replace(timing, first_s=timing.first_s + (task.tokens - 1) / timing.tokens_per_s)

    return to_the_end
