"""Times the check `choice` among 77 labels against among 4. The target is at most 3 times as long."""

import argparse
import itertools
import statistics

from benchmarks.common import MODEL, print_setup, ratio, verdict
from tokenpace import Engine, EvalRequest

THINGS = ["card", "transfer", "refund", "top_up", "cash_withdrawal", "direct_debit", "exchange_rate"]
TROUBLES = ["pending_{}", "{}_declined", "cancel_{}", "wrong_{}", "{}_fee", "missing_{}", "{}_limit", "unknown_{}"]
TROUBLES += ["change_{}", "{}_not_working", "verify_{}"]
LABELS = [trouble.format(thing) for trouble, thing in itertools.product(TROUBLES, THINGS)]
CASES = {
    "My card payment has been waiting for three days.": "pending_card",
    "Why was the transfer to my landlord turned down?": "transfer_declined",
    "I would like to stop the refund that I asked for.": "cancel_refund",
    "You added the wrong amount when I topped up.": "wrong_top_up",
}
PROMPTS = {
    "the prompt lists the labels": "Label the message as one of: LABELS.\nMessage: {{text}}",
    "the prompt does not": "Give the intent of this message to a bank: {{text}}",
}


def seconds_per_case(engine: Engine, target: str, prompt: str, labels: list[str]) -> float:
    request = EvalRequest(
        targets=target,
        cases=[{"text": text, "label": label} for text, label in CASES.items()],
        prompts=prompt.replace("LABELS", ", ".join(labels)),
        check="choice",
        choices=labels,
    )
    report = engine.evaluate(request)
    engine.studies.delete(str(report.id))  # otherwise the next round would reuse its replies
    return statistics.fmean(case.total_s or 0 for case in report.rows[0].cases)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", default=f"{MODEL}@openvino/int8")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print_setup()
    with Engine() as engine:
        for name, prompt in PROMPTS.items():
            rounds = [
                [seconds_per_case(engine, options.target, prompt, labels) for labels in (list(CASES.values()), LABELS)]
                for _ in range(options.rounds)
            ]
            few, many = zip(*rounds, strict=True)
            met = verdict([b / a for a, b in rounds], 3, at_most=True)
            print(
                f"When {name}: {statistics.median(few) * 1000:.0f} ms among 4, {statistics.median(many) * 1000:.0f} ms "
                f"among {len(LABELS)}; ratio {ratio(many, few)}, {met}",
                flush=True,
            )


if __name__ == "__main__":
    main()
