"""Trains a LoRA adapter with PEFT, in the time that it is given. `train` runs only in a child process."""

import itertools
import json
import os
import random
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tokenpace.engine.backends.openmp import SpinGuard
from tokenpace.engine.core.errors import ModelError
from tokenpace.engine.decoding.prefix_cache import shared_length
from tokenpace.engine.models.loading import read_tokenizer
from tokenpace.engine.tasks.method import Example, Method
from tokenpace.engine.tasks.training_set import ValueSwapper
from tokenpace.engine.text.prompt import PromptBuilder

RANK, LEARNING_RATE, BATCH_SIZE, WARM_UP_STEPS, MAX_EPOCHS = 16, 1e-3, 4, 8, 16
_PACKED_TOKENS = 512
_CHECKPOINT, _CHECKPOINT_EVERY_S = "checkpoint.safetensors", 20
_NICENESS = 15

Sample = tuple[list[int], list[int]]
"""The tokens of a prompt, and those of its answer."""


def train(
    report: Callable[..., None],
    method: dict[str, Any],
    base: str,
    tokenizer: str,
    template: str | None,
    device: str,
    output: str,
    deadline: float,
    trust_remote_code: bool,
) -> None:
    """Writes an adapter that gives the answers of `method.examples`, and ends by the `deadline` (a Unix time).

    The learning rate falls to zero with the time that is left, so a slow or busy machine takes fewer steps and still
    finishes its schedule. A process that was killed goes on from its last checkpoint.
    """
    if hasattr(os, "nice"):
        os.nice(_NICENESS)  # a chat gets the processor first
    report("loading the model")
    import torch

    own, folder = Method(**method), Path(output)
    samples = _samples(own, read_tokenizer(Path(tokenizer), trust_remote_code), template)
    model = _with_adapter(Path(base), device, trust_remote_code)
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimiser = torch.optim.AdamW(weights.values(), LEARNING_RATE, weight_decay=0.0, fused=True)
    done, resumed_at = _resume(folder / _CHECKPOINT, weights)
    samples = itertools.islice(samples, done, None)
    packs, spin_guard = _can_pack(model), SpinGuard(torch.get_num_threads())
    began = saved_at = time.time()
    progress, seconds = resumed_at, max((deadline - began) * (1 - resumed_at), 1e-3)
    for step in itertools.count(1):
        spin_guard.adapt()
        batch = list(itertools.islice(samples, BATCH_SIZE))
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(1, step / WARM_UP_STEPS) * (1 - progress)
        fits = packs and sum(len(prompt + answer) for prompt, answer in batch) <= _PACKED_TOKENS
        answer_tokens, loss = sum(len(answer) for _, answer in batch), 0.0
        for together in [batch] if fits else [[sample] for sample in batch]:
            part = _token_losses(model, together).sum() / answer_tokens
            part.backward()
            loss += part.item()
        if not torch.nn.utils.clip_grad_norm_(weights.values(), 1.0).isfinite():
            raise ModelError("Training gave numbers that are not finite. Choose another model.")
        optimiser.step()
        optimiser.zero_grad()
        done, now = done + len(batch), time.time()
        epochs, step_s = done / len(own.examples), (now - began) / step
        progress = max(epochs / MAX_EPOCHS, resumed_at + (1 - resumed_at) * (now - began) / seconds)
        report(f"{epochs:.1f} passes over the cases, loss {loss:.3f}", min(progress, 1), epochs=epochs, loss=loss)
        if progress >= 1 or now + step_s > deadline:
            break
        if now - saved_at > _CHECKPOINT_EVERY_S:
            _save_checkpoint(folder / _CHECKPOINT, weights, done, progress)
            saved_at = now
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / _CHECKPOINT).unlink(missing_ok=True)


def _samples(method: Method, tokenizer: Any, template: str | None) -> Iterator[Sample]:
    """Yields the examples without end, with the very prompt tokens that the served model will read."""
    end = tokenizer.named_id("eos_token")
    builder = PromptBuilder(tokenizer, None, end)
    newline, rng, swapper = tokenizer.encode("\n", False), random.Random(0), ValueSwapper(method.examples)

    def tokens(example: Example) -> Sample:
        prompt = builder.build(method.request(example.text), template or tokenizer.chat_template, 0).ids
        reply = method.reply_for(example.answer)
        # At the start of a text, a SentencePiece tokenizer would add a space that the schema does not allow.
        after_newline = tokenizer.encode(f"\n{reply}", False)
        is_apart = after_newline[: len(newline)] == newline
        answer = after_newline[len(newline) :] if is_apart else tokenizer.encode(reply, False)
        return prompt, answer if end is None else [*answer, end]

    for epoch in itertools.count():
        for example in rng.sample(method.examples, len(method.examples)):
            yield tokens(swapper.varied(example, rng) if epoch else example)


def _with_adapter(base: Path, device: str, trust_remote_code: bool) -> Any:
    import torch
    from peft import LoraConfig, get_peft_model

    from tokenpace.engine.backends.pytorch.weights import load_weights

    has_bf16 = device != "cpu" and torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = torch.bfloat16 if has_bf16 else torch.float32
    model = load_weights(base, trust_remote_code, dtype=dtype, device_map={"": device})
    torch.manual_seed(0)
    config = LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=RANK, target_modules="all-linear")
    return get_peft_model(model, config).eval()  # with no dropout, so that `_can_pack` compares like with like


def _token_losses(model: Any, batch: Sequence[Sample]) -> Any:
    """Returns the loss on each answer token, with no padding and no logits for the prompts.

    The samples are packed into one sequence, which holds their shared prefix once. An attention mask lets each sample
    see only that prefix and its own tokens.
    """
    import torch

    first = batch[0][0]
    shared = min(shared_length(first, prompt[:-1]) for prompt, _ in batch)
    ids, positions, owners = first[:shared], list(range(shared)), [0] * shared
    kept, targets = list[int](), list[int]()
    for number, (prompt, answer) in enumerate(batch, 1):
        own = (prompt + answer)[shared:-1]
        ids, positions, owners = (
            ids + own,
            [*positions, *range(shared, shared + len(own))],
            owners + [number] * len(own),
        )
        kept += range(len(ids) - len(answer), len(ids))
        targets += answer

    def tensor(values: Any) -> Any:
        return torch.tensor(values, device=model.device)

    inputs = {"input_ids": tensor([ids]), "logits_to_keep": tensor(kept), "use_cache": False}
    if len(batch) > 1:
        owner = tensor(owners)
        sees = ((owner[:, None] == owner) | (owner == 0)).tril()
        mask = torch.where(sees, 0.0, torch.finfo(model.dtype).min).to(model.dtype)
        inputs |= {"attention_mask": mask[None, None], "position_ids": tensor([positions])}
    logits = model(**inputs).logits[0]
    logits = logits if len(logits) == len(kept) else logits[kept]  # some architectures ignore `logits_to_keep`
    return torch.nn.functional.cross_entropy(logits.float(), tensor(targets), reduction="none")


def _can_pack(model: Any) -> bool:
    """Whether the attention mask isolates packed samples. It cannot in a model with convolutions or recurrence."""
    import torch

    def second_after(first: Sample) -> Any:
        return _token_losses(model, [first, ([3, 4, 5], [6, 7])])[-2:]

    with torch.no_grad():
        try:
            one, other = second_after(([3, 8, 9], [10, 11])), second_after(([3, 12, 13, 14], [15, 16]))
        except (RuntimeError, ValueError, TypeError, IndexError):  # the architecture takes no mask of this shape
            return False
    return bool(torch.allclose(one, other, atol=1e-3 if model.dtype == torch.float32 else 0.1))


def _save_checkpoint(path: Path, weights: dict[str, Any], samples: int, progress: float) -> None:
    from safetensors.torch import save_file

    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    save_file({name: weight.data for name, weight in weights.items()}, partial, {"at": json.dumps([samples, progress])})
    partial.replace(path)


def _resume(path: Path, weights: dict[str, Any]) -> tuple[int, float]:
    """Loads the checkpoint if there is one, and returns the samples and the share of the schedule that are done."""
    from safetensors import safe_open

    if not path.is_file():
        return 0, 0.0
    with safe_open(path, "pt") as file:
        for name, weight in weights.items():
            weight.data.copy_(file.get_tensor(name))
        samples, progress = json.loads(file.metadata()["at"])
    return samples, progress
