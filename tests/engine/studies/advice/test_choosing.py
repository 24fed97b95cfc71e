"""The advisor on one model whose options run at speeds that the test sets."""

import pytest

from tests.support import tiny
from tests.support.scripted import Script, use_backend
from tests.support.timing import steady_machine
from tokenpace import AdviceRequest, Engine, EvalRequest, InputError, Request, Runtime
from tokenpace.engine.core.machine import CpuWatch

pytestmark = pytest.mark.slow


class Machine:
    """`paces` has each precision's seconds for a prompt and for a token, and `by_threads` a factor on both."""

    def __init__(self):
        self.now, self.by_threads, self.replies = 0.0, {}, {}
        self.paces = {"fp32": (1, 0.1), "bf16": (1, 0.1), "fp16": (1, 0.1)}

    def open(self, files):
        script, factor = Script(tiny.byte_level_bpe()), self.by_threads.get(files.threads, 1)
        script.runtime = Runtime(backend="scripted", threads=files.threads or 4)
        script.reply = self.replies.get(files.target.precision, script.reply)
        prompt_s, token_s = self.paces[files.target.precision]

        def spend(position):
            self.now += factor * (token_s if position else prompt_s)

        script.before_step = spend
        return script


@pytest.fixture
def machine(monkeypatch):
    steady_machine(monkeypatch)
    use_backend(monkeypatch, (machine := Machine()).open)
    return machine


@pytest.fixture
def engine(machine):
    with Engine(clock=lambda: machine.now) as engine:
        yield engine


@pytest.fixture
def advise(engine, llama):
    def advise(**fields):
        defaults = {"models": f"{llama}@cpu", "repeats": 3, "reply_tokens": 4, "threads": ()}
        advice = engine.advise(AdviceRequest(**defaults | fields))
        return advice, {candidate.target.rpartition("/")[2]: candidate for candidate in advice.candidates}

    return advise


def test_the_mix_decides_between_a_fast_reader_and_a_fast_writer(machine, advise):
    machine.paces |= {"fp32": (1, 0.2), "bf16": (2, 0.1), "fp16": (2, 0.2)}
    (short, options), (long, _) = advise(reply_tokens=2), advise(reply_tokens=41)
    assert (short.recommended[-4:], long.recommended[-4:]) == ("fp32", "bf16")
    assert options["fp32"].reply_s == pytest.approx(1.2)


def test_a_hopeless_option_is_timed_once_unless_it_is_asked_for(machine, advise, engine, llama):
    machine.paces["fp16"] = (5, 0.5)
    advice, options = advise()
    slow = options["fp16"]
    assert "5.0 times as long" in slow.excluded_by["speed"] and (slow.kl_mean, slow.memory_bytes) == (None, None)
    assert sum(run.target == slow.target for run in engine.history.list(100)) == 2  # the cold run, and one more
    runs = engine.history.count()
    assert advise()[0].recommended == advice.recommended and engine.history.count() == runs
    for asked in ({"every_option": True}, {"models": [f"{llama}@cpu/fp32", slow.target], "fresh": True}):
        assert advise(**asked)[1]["fp16"].measured


def test_a_fast_option_that_loses_too_much_drops_no_other(machine, advise):
    machine.paces["bf16"], machine.replies["bf16"] = (0.1, 0.01), "Something else"
    advice, options = advise(max_kl=0.01)
    assert list(options["bf16"].excluded_by) == ["kl"] and options["fp32"].measured and advice.recommended


@pytest.mark.parametrize(("factor", "threads"), [(0.5, 2), (0.99, None), (2, None)])
def test_a_thread_count_is_named_only_if_it_is_clearly_faster(machine, advise, engine, llama, factor, threads):
    machine.by_threads[2] = factor
    advice, options = advise(models=f"{llama}@cpu/fp32", threads=[2])
    assert (options["fp32"].threads, "with 2 threads" in advice.reason) == (threads, bool(threads))
    assert options["fp32"].reply_s == pytest.approx(1.3 * (factor if threads else 1))
    runs = engine.history.count()
    assert advise(models=f"{llama}@cpu/fp32", threads=[2])[0].reason == advice.reason and engine.history.count() == runs


def test_several_users_are_timed_together(advise, engine, llama):
    advise(models=f"{llama}@cpu/fp32", users=3, prompt_tokens=20)
    assert sum((run.kind, run.prompt_tokens) == ("load", 20) for run in engine.history.list(100)) == 3 * 4


def test_given_cases_the_slower_option_that_is_right_wins(machine, advise, llama):
    machine.paces["bf16"], machine.replies = (0.5, 0.05), {"fp32": "yes", "bf16": "no"}
    models = [f"{llama}@cpu/fp32", f"{llama}@cpu/bf16"]
    assert advise(models=models, max_kl=1000)[0].recommended == models[1]
    cases = [{"prompt": f"Is {n} a number?", "expected": n} for n in range(12)]
    advice, options = advise(models=models, evaluation=EvalRequest(cases=cases, check=lambda reply, _: reply == "yes"))
    assert (advice.recommended, options["fp32"].accuracy, options["bf16"].accuracy) == (models[0], 1, 0)
    assert advice.reason == advice.evaluation.reason and advice.script and not advice.best_of_each


def test_nothing_that_was_asked_for_is_ignored(advise, llama):
    for fields in ({"prompts": ["Hi"], "prompt_tokens": 9}, {"evaluation": EvalRequest(targets="other")}):
        with pytest.raises(InputError, match="Leave"):
            advise(**fields)
    advice, _ = advise(models=f"{llama}@cpu/fp32", prompts=[{"prompt": "Hi", "expected": "Hello"}])
    assert "were not checked" in advice.warnings[0]


@pytest.fixture
def auto(engine, llama, monkeypatch):
    """The precision that `auto` takes, on a machine that has only PyTorch."""
    devices = [device for device in engine.devices() if device.name == "cpu"]
    monkeypatch.setattr(engine.router.local.placer, "devices", lambda: devices)
    return lambda: engine.models.check(str(llama)).choose().target.precision


def test_auto_takes_the_fastest_that_loses_little_and_says_why(machine, advise, auto, engine, llama):
    machine.paces |= {"fp16": (0.8, 0.08), "bf16": (0.1, 0.01)}
    machine.replies["bf16"], machine.by_threads[2] = "Something else", 0.5
    assert auto() == "fp32"
    advice, _ = advise(threads=[2], max_kl=1000)
    assert (advice.recommended[-4:], advice.automatic, auto()) == ("bf16", {str(llama): f"{llama}@cpu/fp16"}, "fp16")
    run = engine.generate(Request(target=str(llama), prompt="Hi"))
    assert run.runtime.threads == 2 and "clearly faster than PyTorch fp16 with 2 threads" in run.chosen_because


def test_auto_stays_without_a_fair_comparison(machine, advise, auto, llama, monkeypatch):
    machine.paces["fp16"] = (0.8, 0.08)
    assert advise(models=[f"{llama}@cpu/fp16", f"{llama}@cpu/bf16"])[0].automatic == {}
    monkeypatch.setattr(CpuWatch, "others_were_busy", lambda self: True)
    machine.by_threads[2] = 0.5
    advice, options = advise(threads=[2])
    assert (advice.automatic, auto(), options["fp16"].threads) == ({}, "fp32", None)
