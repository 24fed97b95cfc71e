"""Many clients, long use and hard kills, against servers that this starts on loopback. See docs/reliability.md.

It checks what is right and what memory is used, not speed, so the machine need not be idle. POSIX only.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks.common import print_setup
from benchmarks.stress_clients import many_clients
from benchmarks.stress_kills import Kills
from benchmarks.stress_page import long_chat, stopped_by, two_servers
from tokenpace import Engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="smollm2-135m@openvino/int8", help="for all but the hard kills")
    parser.add_argument("--clients", type=int, default=50)
    parser.add_argument("--seconds", type=float, default=600, help="0 leaves the clients out")
    parser.add_argument("--turns", type=int, default=200, help="0 leaves the page out")
    parser.add_argument("--write-kills", type=int, default=100)
    parser.add_argument("--conversion-kills", type=int, default=10)
    parser.add_argument("--study-kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    for name in ("TOKENPACE_DATABASE_URL", "TOKENPACE_BUCKET", "TOKENPACE_API_KEY", "TOKENPACE_CONFIG", "SPACE_ID"):
        os.environ.pop(name, None)  # the user's own history is left alone
    print_setup()
    faults: list[str] = []
    with tempfile.TemporaryDirectory(prefix="tokenpace-stress-") as folder:
        if options.seconds:
            faults += many_clients(Path(folder, "load"), options.model, options.clients, options.seconds, options.seed)
        if options.turns:
            faults += _on_the_page(Path(folder), options.model, options.turns)
        if options.write_kills or options.conversion_kills or options.study_kills:
            kills = Kills(Path(folder, "kills"), random.Random(options.seed))
            faults += kills.in_writes(options.write_kills) + kills.in_conversions(options.conversion_kills)
            faults += kills.in_studies(options.study_kills)  # last: its victims report runs before they are stored
    print(f"\n{len(faults)} faults", *faults[:20], sep="\n")
    sys.exit(bool(faults))


def _on_the_page(folder: Path, target: str, turns: int) -> list[str]:
    with Engine() as engine:  # converted once, and lent to each server
        list(engine.models.convert(target))
        stores = [engine.home / name for name in ("models", "hub")]

    def home(name: str) -> Path:
        (folder / name).mkdir()
        for store in filter(Path.exists, stores):
            (folder / name / store.name).symlink_to(store)
        return folder / name

    faults = long_chat(home("chat"), target, turns)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGKILL):
        faults += stopped_by(number, home(number.name), target)
    return faults + two_servers(home("two"), target)


if __name__ == "__main__":
    main()
