"""Tokenpace beside transformers, optimum-intel, openvino-genai, llama.cpp and the limit set by memory bandwidth.

All get the same prompt tokens and threads, and take turns, each in its own process.
Needs `pip install -r benchmarks/requirements.txt`, and llama.cpp.
"""

import argparse
import json
import signal
import sys
from dataclasses import asdict
from pathlib import Path

import platformdirs
import psutil

CPU_ONLY = ("decode", "first-token", "gguf", "gguf-lookup", "gguf-concurrent", "whole-reply")
ROWS: tuple[str, ...] = (
    *CPU_ONLY,
    "next-turn",
    "shared-prompt",
    "speculation",
    "concurrent",
    "json-schema",
    "own-work",
    "pytorch",
)
ROWS += ("before",)
SPECULATION_TARGETS = {"edit": 1.7, "extract": 1.7, "story": 0.97}


def two_or_more(text: str) -> int:
    if int(text) < 2:
        raise argparse.ArgumentTypeError("must be 2 or more")
    return int(text)


def assignment(text: str) -> tuple[str, str]:
    name, value = text.split("=", 1)
    return name, value


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.peers", description=__doc__)
    add = parser.add_argument
    add("--model", default="smollm2-360m", help="a preset, Hub id or folder (%(default)s)")
    add("--rows", nargs="+", choices=ROWS, metavar="ROW", help=f"of {', '.join(ROWS)} (all; on CUDA, pytorch)")
    add(
        "--precisions",
        nargs="+",
        choices=("int8", "int4", "fp16"),
        default=["int8", "int4"],
        help="decode runs in each, and the other OpenVINO rows in the first (int8 int4)",
    )
    add("--device", default="cpu", help="for PyTorch; with cuda, every row that is run uses it (%(default)s)")
    add("--torch-precision", choices=("fp32", "fp16", "bf16"), help="(fp32; on CUDA, bf16)")
    add(
        "--workloads",
        nargs="+",
        choices=SPECULATION_TARGETS,
        default=list(SPECULATION_TARGETS),
        help="for speculation (all)",
    )
    add("--draft", metavar="MODEL", help="also speculate with this draft model")
    add("--tokens", type=two_or_more, default=32, help="in a reply; doubled for speculation and visitors (%(default)s)")
    add(
        "--seconds",
        type=float,
        default=12,
        help="rounds go on for this long, 3 at least; doubled for decode (%(default)s)",
    )
    add("--rounds", type=two_or_more, help="exactly this many instead")
    add("--threads", type=int, default=psutil.cpu_count(logical=False), help="(%(default)s)")
    add(
        "--openvino", type=assignment, nargs="+", default=[], metavar="NAME=VALUE", help="properties for OpenVINO peers"
    )
    add("--before", type=Path, metavar="FOLDER", help="another checkout of Tokenpace, for the row `before`")
    add("--llama", metavar="FOLDER", help="where llama-server is (on PATH)")
    add(
        "--cache",
        type=Path,
        default=platformdirs.user_cache_path("tokenpace-peers"),
        help="for the peers' files, such as GGUF (%(default)s)",
    )
    add("--json", type=Path, metavar="FILE", help="save every round")
    options = parser.parse_args()
    options.workloads = {name: SPECULATION_TARGETS[name] for name in options.workloads}
    on_cpu = options.device == "cpu"
    options.rows = options.rows or (
        [row for row in ROWS if options.before or row != "before"] if on_cpu else ["pytorch"]
    )
    if "before" in options.rows and not options.before:
        parser.error("the row `before` needs --before")
    options.torch_precision = options.torch_precision or ("fp32" if on_cpu else "bf16")
    if not on_cpu and set(options.rows) & set(CPU_ONLY):
        parser.error(f"{', '.join(CPU_ONLY)} compare runtimes on the CPU: leave them out, or --device")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"there is no folder {options.json.parent} for --json")
    return options


def plan(options: argparse.Namespace) -> dict[tuple[str, str], list[str]]:
    """Device and precision → rows."""
    rows = [row for row in ROWS if row in options.rows]
    torch = options.device, options.torch_precision
    if options.device != "cpu":
        return {torch: rows}
    first, *others = dict.fromkeys(options.precisions)
    return {
        ("openvino", first): [row for row in rows if row != "pytorch"],
        **{("openvino", precision): [row for row in rows if row == "decode"] for precision in others},
        torch: [row for row in rows if row == "pytorch"],
    }


def main() -> None:
    options = parse()
    from benchmarks.common import print_setup
    from benchmarks.peers.gguf_rows import AllRows
    from benchmarks.peers.lineup import Lineup
    from benchmarks.peers.rounds import Table
    from tokenpace import TokenpaceError
    from tokenpace.engine.core.machine import describe_machine, installed_version, library_versions

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # suspended contenders cannot end themselves
    print_setup()
    print(f"{options.model}, {options.threads} threads, replies of {options.tokens} tokens\n")
    table = Table()
    try:
        lineup = Lineup(options)
        for (device, precision), rows in plan(options).items():
            try:
                for row in rows:
                    getattr(AllRows(lineup, table, device, precision), row.replace("-", "_"))()
            finally:
                lineup.close()
    except (TokenpaceError, KeyboardInterrupt) as error:
        sys.exit(str(error) or "Stopped.")
    finally:  # what was measured is kept, however it ends
        if table.rows:
            print(table)
        if table.trials and options.json:
            versions = library_versions() | {"openvino-genai": installed_version("openvino-genai")}
            setup = {"options": vars(options), "machine": describe_machine(), "versions": versions}
            saved = setup | {"trials": [asdict(trial) for trial in table.trials]}
            options.json.write_text(json.dumps(saved, default=str), encoding="utf-8")
    if any(why.startswith("failed") for trial in table.trials for why in trial.absent.values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
