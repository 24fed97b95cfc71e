import pytest
import torch
import transformers

from tests.support import tiny
from tests.support.scripted import Script, use_backend
from tokenpace import Engine, Finished, InputError, Parted, Refused, Request, Settings

SHORT = Settings(temperature=0, max_tokens=40)


def requests(*targets, settings=SHORT):
    return [Request(target=target, prompt="Once upon a time", settings=settings) for target in targets]


def outcomes(stream):
    events = list(stream)
    return {e.index: e.run if isinstance(e, Finished) else e.error for e in events if isinstance(e, Finished | Refused)}


@pytest.fixture
def scripts(monkeypatch):
    """A backend of its own for each precision."""
    made = {precision: Script(tiny.byte_level_bpe()) for precision in ("fp32", "bf16")}
    use_backend(monkeypatch, lambda files: made[files.target.precision])
    return made


def test_targets_take_turns_after_a_warm_up_and_a_failure_stops_no_other(engine, scripts, llama):
    order = []
    for name, script in scripts.items():
        script.reply, script.before_step = [40], lambda position, name=name: order.append(name)
    stream = engine.compare(requests(f"{llama}@cpu/fp32", "./nowhere", f"{llama}@cpu/bf16"), mark_partings=False)
    found = outcomes(stream)
    assert order == ["fp32"] * (3 + 40) + ["bf16"] * (3 + 40)
    assert isinstance(found[1], InputError)
    assert [(found[i].cold, found[i].load_s > 0, found[i].completion_tokens) for i in (0, 2)] == [(False, True, 40)] * 2
    assert found[0].settings.seed == found[2].settings.seed
    assert engine.history.count() == 2


def test_together_really_overlaps_and_is_marked(engine, scripts, llama):
    positions = []
    for script in scripts.values():
        script.reply, script.before_step = [40], positions.append
    targets = (f"{llama}@cpu/fp32", f"{llama}@cpu/bf16", f"{llama}@cpu/fp32")
    found = outcomes(engine.compare(requests(*targets), together=True, mark_partings=False))
    assert [position for position in positions if position >= 20][:4] == [20, 20, 21, 21]
    assert [(found[i].target, found[i].contended, found[i].finish_reason) for i in range(3)] == [
        (t, True, "length") for t in targets
    ]


@pytest.mark.slow
@pytest.mark.parametrize("together", [False, True])
def test_targets_that_do_not_fit_together_are_loaded_in_turn(llama, together):
    with Engine(memory_budget="2MB") as engine:
        found = outcomes(engine.compare(requests(f"{llama}@cpu/fp32", f"{llama}@cpu/bf16"), together=together))
        assert len(engine.models.loaded()) == 1
    assert [run.cold for run in found.values()] == [False, False]
    assert any("took turns" in warning for warning in found[0].warnings) == together


@pytest.mark.slow
def test_the_parting_token_has_both_sides_probabilities(shared_engine, llama):
    events = list(
        shared_engine.compare(requests(f"{llama}@cpu/fp32", f"{llama}@openvino/int4", f"{llama}@openvino/fp32"))
    )
    a, b, _ = (event.run for event in events if isinstance(event, Finished))
    parted, same = (event for event in events if isinstance(event, Parted))
    at = parted.position
    assert (a.token_ids[:at] == b.token_ids[:at], a.token_ids[at] == b.token_ids[at]) == (True, False)
    assert a.text[: parted.offset] == b.text[: parted.offset]
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    expected = model(torch.tensor([a.prompt_token_ids + a.token_ids[:at]])).logits[0, -1].softmax(-1)
    assert parted.probabilities[0] == pytest.approx(expected[[a.token_ids[at], b.token_ids[at]]].tolist(), rel=1e-3)
    assert parted.probabilities[1][1] > parted.probabilities[1][0]
    assert (same.other, same.index, same.position) == (0, 2, None)
    assert b.model_disk_bytes < a.model_disk_bytes


def test_ending_early_is_parting_but_being_cut_short_is_not(engine, scripts, llama):
    scripts["fp32"].reply, scripts["bf16"].reply = [40, 41, tiny.EOS], [40, 41, 42, tiny.EOS]
    pair = requests(f"{llama}@cpu/fp32", f"{llama}@cpu/bf16")
    *_, parted = engine.compare(pair)
    assert (parted.position, parted.tokens[0]) == (2, None)
    assert [round(p) for side in parted.probabilities for p in side] == [1, 0, 0, 1]
    *_, parted = engine.compare([*requests(f"{llama}@cpu/fp32", settings=Settings(max_tokens=1)), pair[1]])
    assert parted.position is None


@pytest.mark.parametrize("count", [1, 5])
def test_two_to_four_columns(engine, count):
    with pytest.raises(InputError, match="2 to 4"):
        engine.compare(requests(*["m"] * count))
