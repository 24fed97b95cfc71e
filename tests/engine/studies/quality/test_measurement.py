import shutil
import tracemalloc
from dataclasses import replace

import pytest
import torch
import transformers

from tests.support import GPT2, SMOL, tiny
from tokenpace import Engine, InputError, QualityRequest, Target
from tokenpace.engine.presets import built_in_texts

pytestmark = pytest.mark.slow

PROMPTS = ["Hello", "Once upon a time there was", "今天", "The lazy dog", "a != b"]


def independently(reference, target, sequences):
    """The figures from one plain forward pass over each (ids, prompt length)."""
    kl, agree, losses = [], [], [[], []]
    for ids, skip in sequences:
        with torch.no_grad():
            p, q = (
                model(torch.tensor([ids])).logits[0, skip - 1 : -1].double().log_softmax(-1)
                for model in (reference, target)
            )
        kl.append(torch.nn.functional.kl_div(q, p, log_target=True, reduction="none").sum(-1))
        agree.append((p.argmax(-1) == q.argmax(-1)).double())
        for loss, side in zip(losses, (p, q), strict=True):
            loss.append(torch.nn.functional.nll_loss(side, torch.tensor(ids[skip:]), reduction="none"))
    kl = torch.cat(kl)
    figures = {"kl_mean": kl.mean(), "kl_p99": kl.quantile(0.99), "top1_agreement": torch.cat(agree).mean()}
    figures |= {
        "reference_perplexity": torch.cat(losses[0]).mean().exp(),
        "perplexity": torch.cat(losses[1]).mean().exp(),
    }
    return {"tokens": len(kl), **{name: float(value) for name, value in figures.items()}}, float(kl.max())


def figures(report, names):
    return {name: getattr(report, name) for name in names}


def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


@pytest.fixture(scope="module")
def blurred(llama, tmp_path_factory):
    """The tiny model with its weights rounded, as a lower precision would."""
    folder, model = shutil.copytree(llama, tmp_path_factory.mktemp("models") / "blurred"), load(llama)
    for weights in model.parameters():
        weights.data = (weights.data * 32).round() / 32
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("placement", ["cpu/fp32", "openvino/int8"])
def test_a_target_against_itself_loses_nothing(shared_engine, llama, placement):
    target = f"{llama}@{placement}"
    report = shared_engine.quality(QualityRequest(target=target, reference=target, prompts=PROMPTS, max_tokens=8))
    assert (report.kl_mean, report.kl_p99, report.top1_agreement, report.worst_tokens) == (0, 0, 1, [])
    assert report.perplexity == report.reference_perplexity


@pytest.mark.parametrize("device", ["cpu", "openvino"])
def test_built_in_texts_match_transformers(shared_engine, llama, blurred, device):
    report = shared_engine.quality(QualityRequest(target=f"{blurred}@cpu", reference=f"{llama}@{device}/fp32"))
    sequences = [(tiny.byte_level_bpe().encode(text).ids, 1) for text in built_in_texts("quality").values()]
    expected, worst = independently(load(llama), load(blurred), sequences)
    assert figures(report, expected) == pytest.approx(expected, rel=1e-3)
    assert report.kl_mean > 0.01
    change, (low, high) = expected["perplexity"] / expected["reference_perplexity"], report.ci95["perplexity"]
    assert report.perplexity_change_percent == pytest.approx(100 * (change - 1), abs=0.01)
    paired_low, paired_high = report.ci95["perplexity_change_percent"]
    assert paired_high - paired_low < 100 * (high - low) / report.perplexity
    assert [token.kl for token in report.worst_tokens] == sorted(
        (token.kl for token in report.worst_tokens), reverse=True
    )
    assert report.worst_tokens[0].kl == pytest.approx(worst, rel=1e-3)
    assert report.worst_tokens[0].context.strip("\ufffd") in built_in_texts("quality")[report.worst_tokens[0].source]
    for name, (low, high) in report.ci95.items():
        assert low < getattr(report, name) < high


def test_prompts_are_scored_on_the_references_replies_with_one_model_in_memory(llama, blurred, monkeypatch):
    monkeypatch.setattr("tokenpace.engine.measures.kl.ROUND_BYTES", 100_000)
    request = QualityRequest(
        target=f"{blurred}@cpu/fp32", reference=f"{llama}@cpu/fp32", prompts=[*PROMPTS, ""], raw=True, max_tokens=40
    )
    with Engine(memory_budget="2MB") as engine:
        report = engine.quality(request)
        assert len(engine.models.loaded()) == 1
    prompts = [tiny.byte_level_bpe().encode(prompt).ids for prompt in PROMPTS]
    sequences = [
        (ids + tiny.reference_ids(llama, text, 40)[1], len(ids)) for ids, text in zip(prompts, PROMPTS, strict=True)
    ]
    expected, _ = independently(load(llama), load(blurred), sequences)
    assert figures(report, expected) == pytest.approx(expected, rel=1e-3)
    assert "Skipped prompt 6" in report.warnings[0]


def test_a_real_models_perplexity_matches_transformers(shared_engine):
    turns = [{"role": "user", "content": "Why is the sky blue?"}]
    report = shared_engine.quality(
        QualityRequest(target=f"{SMOL}@openvino/fp32", reference=f"{SMOL}@cpu", conversation=turns, max_tokens=36)
    )
    (run,) = shared_engine.history.list(1)
    model = load(SMOL)
    expected, _ = independently(model, model, [(run.prompt_token_ids + run.token_ids, run.prompt_tokens)])
    assert figures(report, expected) == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert report.ci95["kl_mean"] is None
    shared_engine.models.unload()


def test_a_model_without_a_kv_cache_is_scored_too(engine, tmp_path):
    folder = tiny.save_model(tmp_path / "mamba", "mamba")
    report = engine.quality(QualityRequest(target=f"{folder}@cpu/bf16", prompts="Hello", max_tokens=8))
    assert (report.reference, report.tokens) == (f"{folder}@cpu/fp32", 8)
    assert report.kl_mean > 0


def test_memory_does_not_grow_with_the_prompts(engine, script, llama):
    script.vocab_size, script.reply = 50_000, [40]

    def peak(prompts):
        tracemalloc.start()
        engine.quality(QualityRequest(target=f"{llama}@cpu", prompts=["Hi"] * prompts, max_tokens=8))
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    peak(1)
    one_prompts_logits = 8 * 50_000 * 4
    assert peak(16)[0] - peak(4)[0] < 2 * one_prompts_logits


def test_different_vocabularies_are_refused_before_any_conversion(engine, llama):
    with pytest.raises(InputError, match=r"different vocabularies .* and 50,257 tokens"):
        engine.quality(QualityRequest(target=f"{llama}@openvino", reference=GPT2))
    assert [stored.kind for stored in engine.models.stored() if stored.kind == "converted"] == []


def test_a_prompt_that_does_not_fit_is_refused(engine, script, llama):
    with pytest.raises(InputError, match=r"Prompt 2: .* context holds 1,024"):
        engine.quality(QualityRequest(target=f"{llama}@cpu/bf16", prompts=["Hi", "#" * 2000]))


def test_a_precision_is_judged_against_the_one_that_would_otherwise_run(engine, script, llama, monkeypatch):
    traits = Target.parse(f"{llama}@cpu").traits
    monkeypatch.setattr("tokenpace.engine.models.placement.traits_of", lambda _: replace(traits, preferred=("fp16",)))
    report = engine.quality(QualityRequest(target=f"{llama}@cpu/bf16", prompts=["Hi"] * 8, max_tokens=2))
    assert (report.reference, report.alternative) == (f"{llama}@cpu/fp32", f"{llama}@cpu/fp16")
    assert report.conclusion.headline.startswith("You can use llama · PyTorch bf16 in place of llama · PyTorch fp16")


def test_no_text_is_both_learnt_from_and_judged_on():
    lines = [
        {line for text in built_in_texts(name).values() for line in text.split("\n") if len(line) > 20}
        for name in ("quality", "calibration")
    ]
    assert not lines[0] & lines[1]
