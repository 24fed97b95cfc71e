"""Phrases that the page and the commands share."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tokenpace.engine.core.units import count, format_rate, format_seconds, format_size

if TYPE_CHECKING:
    from tokenpace.engine.core.events import Parted
    from tokenpace.engine.core.run import Run
    from tokenpace.engine.models.inventory import StoredModel
    from tokenpace.engine.serving.manager import ModelCheck

ENDINGS = {"eos": "ended", "stop": "stop matched", "length": "length limit", "cancelled": "stopped", "error": "error"}
MARK_WORDS = {
    "cold": "first after loading",
    "contended": "machine was busy",
    "network": "over the network",
    "estimated": "counts estimated",
}
"""The page's plain words for each of `marks`. The commands print the terms themselves."""
MARK_HELP = {
    "cold": "Cold: the first run after loading is slower",
    "contended": "Contended: other work shared the device",
    "network": "Timed from here, so the network and the server's queue are included",
    "estimated": "The server gave no token counts, so they and the rates are estimated from the text's length",
}
LETTERS = "ABCD"
OPTION_COLUMNS = ("Device", "Precision", "Memory, estimated", "Fits", "Note")
STORED_COLUMNS = ("Model", "Kind", "Size", "Compile cache", "Revision")


def figures(ttft_s: float | None, decode_tps: float | None, tokens: int) -> list[str]:
    parts = [] if ttft_s is None else [f"first token {format_seconds(ttft_s)}"]
    return [*parts, *([] if decode_tps is None else [format_rate(decode_tps)]), count(tokens, "token")]


def with_one_unit(show: Callable[[float | None], str], first: float | None, word: str, second: float) -> str:
    """Joins two figures, as in "20.1 to 20.9 tokens/s". Times keep both units, which can differ."""
    return f"{format(first, '.1f') if show is format_rate else show(first)} {word} {show(second)}"


def pictures(run: "Run") -> list[str]:
    """Says how much of the time to first token went to encoding pictures, unless they were cached."""
    return [] if not run.image_s else [f"{format_seconds(run.image_s)} on {count(len(run.images), 'picture')}"]


def marks(run: "Run") -> list[str]:
    shared = f"batch of {run.batch_size}" if run.batch_size > 1 else "contended"
    applying = {
        "cold": run.cold,
        shared: run.contended,
        "branch": run.kind == "branch",
        "network": run.remote,
        "estimated": run.counts_estimated,
    }
    return [name for name, applies in applying.items() if applies]


def shortcuts(run: "Run") -> list[str]:
    taken = [f"{count(run.cached_tokens, 'token')} reused"] if run.cached_tokens else []
    if run.speculation and (rate := run.speculation.acceptance_rate) is not None:
        taken.append(f"{rate:.0%} of {run.speculation.guessed:,} proposed tokens accepted")
    return taken


def marks_and_ending(run: "Run") -> list[str]:
    return marks(run) + shortcuts(run) + ([] if run.finish_reason == "eos" else [ENDINGS[run.finish_reason]])


def check_summary(check: "ModelCheck") -> str:
    facts = [
        f"an adapter, merged into {check.base}" if check.base else "",
        f"quantised with {check.quantised_with}" if check.quantised_with else "",
        f"about {check.parameters / 1e6:,.0f} million parameters" if check.parameters else "size unknown",
        f"a context of {check.context_length:,} tokens" if check.context_length else "",
        f"a download of about {format_size(check.download_bytes)}" if check.download_bytes else "",
    ]
    return f"{check.model}: {', '.join(filter(None, facts))}."


def option_rows(check: "ModelCheck") -> list[list[str]]:
    rows = []
    for option in check.options:
        device, precision = option.target.device, option.target.precision
        if option.budget_bytes is None:  # the whole device is missing: say so once
            row = [device, "any", "", "no", option.problem or ""]
        elif option.unavailable:
            row = [device, precision, "", "no", option.unavailable]
        else:
            fits = {True: "yes", False: "no", None: "unknown"}[option.fits]
            note = option.problem or ("stored" if option.target in check.stored else "")
            row = [device, precision, format_size(option.memory_bytes), fits, note]
        if row not in rows:
            rows.append(row)
    return sorted(rows, key=lambda row: row[3] == "no")


def stored_row(stored: "StoredModel") -> list[str]:
    size = stored.recipe.get("group_size")
    groups = "" if size is None else f", groups of {size}" if size > 0 else ", per channel"
    cache = format_size(stored.compile_cache_bytes) if stored.compile_cache_bytes else ""
    return [stored.name, stored.kind + groups, format_size(stored.size_bytes), cache, stored.revision[:8]]


def visible(token: str) -> str:
    """Returns a token with its white space and control characters made visible."""
    marked = token.translate({ord(" "): "·", ord("\n"): "↵", ord("\t"): "→"})
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in marked)


def percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.0005 or share == 0 else "<0.1%"


def parting(parted: "Parted", labels: Sequence[str]) -> str:
    a, b = labels[parted.other], labels[parted.index]
    if parted.position is None:
        return f"{a} and {b} wrote the same tokens for as long as both went on."
    where = f"{a} and {b} part at token {parted.position + 1:,}"
    if not parted.tokens:
        return f"{where}."
    x, y = ("the end of the reply" if token is None else f"“{visible(token)}”" for token in parted.tokens)
    (a_x, a_y), (b_x, b_y) = ([percent(p) for p in side] for side in parted.probabilities)
    return f"{where}. {a} chose {x} at {a_x}, and gave {y} {a_y}. {b} chose {y} at {b_y}, and gave {x} {b_x}."
