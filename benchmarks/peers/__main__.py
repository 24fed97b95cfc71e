"""Times Tokenpace beside llama.cpp's server, openvino-genai, optimum-intel, transformers and the memory's bandwidth.

All get the same prompt tokens and threads, and take turns, each in its own process.
It needs `pip install -r benchmarks/requirements.txt`, and `llama-server`: see docs/performance.md.
"""

import argparse
import json
import signal
import sys
from dataclasses import asdict
from pathlib import Path

import platformdirs
import psutil

HEADLINE_ROWS = ["int4-decode", "int4-prompt", "int8-decode", "int8-prompt", "visitors", "json-extraction"]
HEADLINE_ROWS += ["choice", "memory", "whole-reply", "int8-kl", "int4-kl"]
FURTHER_ROWS = ["busy", "kernel", "gguf", "lookup", "speculation", "next-turn", "shared-prompt", "concurrent"]
FURTHER_ROWS += ["own-work", "pytorch"]
WORKLOADS = ("edit", "extract", "story")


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
    rows = f"by default {', '.join(HEADLINE_ROWS)}; there are also {', '.join(FURTHER_ROWS)}"
    add("--rows", nargs="+", choices=[*HEADLINE_ROWS, *FURTHER_ROWS], default=HEADLINE_ROWS, metavar="ROW", help=rows)
    add("--on", default="openvino/int8", metavar="DEVICE/PRECISION", help="for the rows without a peer (%(default)s)")
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="for the row speculation (all)")
    add("--draft", metavar="TARGET", help="the row speculation also tries this draft model")
    add("--tokens", type=two_or_more, default=32, help="in a reply; some rows take a multiple of it (%(default)s)")
    add("--rounds", type=two_or_more, help="this many for every row, instead of each row's own number")
    add("--threads", type=int, default=psutil.cpu_count(logical=False), help="for every contender (%(default)s)")
    add(
        "--openvino", type=assignment, nargs="+", default=[], metavar="NAME=VALUE", help="properties for OpenVINO peers"
    )
    add("--llama", metavar="FOLDER", help="where llama-server is (on PATH)")
    add("--flash-attention", nargs="+", choices=("on", "off"), default=("on", "off"), help="for llama-server (both)")
    cache = platformdirs.user_cache_path("tokenpace-peers")
    add("--cache", type=Path, default=cache, help="for the peers' own files (%(default)s)")
    add("--json", type=Path, metavar="FILE", help="save every round")
    options = parser.parse_args()
    if options.on.count("/") != 1:
        parser.error("--on takes a device and a precision, such as cuda/bf16")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"there is no folder {options.json.parent} for --json")
    return options


def main() -> None:
    options = parse()
    from benchmarks.common import print_setup
    from benchmarks.peers.lineup import Lineup
    from benchmarks.peers.own_rows import OwnRows
    from benchmarks.peers.rounds import Table
    from benchmarks.peers.rows import PeerRows
    from benchmarks.peers.task import Unavailable
    from tokenpace import TokenpaceError
    from tokenpace.engine.core.machine import describe_machine, installed_version, library_versions

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Suspended contenders cannot end themselves.
    print_setup()
    print(f"{options.model}, {options.threads} threads, replies of {options.tokens} tokens\n")
    table = Table()
    try:
        with Lineup(options) as lineup:
            for row in (name.replace("-", "_") for name in options.rows):
                getattr((PeerRows if hasattr(PeerRows, row) else OwnRows)(lineup, table), row)()
    except (TokenpaceError, Unavailable, KeyboardInterrupt) as error:
        sys.exit(str(error) or "Stopped.")
    finally:  # What was measured is kept, however it ends.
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
