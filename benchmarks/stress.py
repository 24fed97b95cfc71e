"""Many clients, and hard kills, against servers that this starts on loopback. See docs/reliability.md.

It checks what is right and what memory is used, not speed, so the machine need not be idle. POSIX only.
"""

import argparse
import os
import random
import sys
import tempfile
from pathlib import Path

from benchmarks.common import print_setup
from benchmarks.stress_clients import many_clients
from benchmarks.stress_kills import Kills


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="smollm2-135m@openvino/int8", help="for the clients")
    parser.add_argument("--clients", type=int, default=50)
    parser.add_argument("--seconds", type=float, default=600, help="0 leaves the clients out")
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
        if options.write_kills or options.conversion_kills or options.study_kills:
            kills = Kills(Path(folder, "kills"), random.Random(options.seed))
            faults += kills.in_writes(options.write_kills) + kills.in_conversions(options.conversion_kills)
            faults += kills.in_studies(options.study_kills)  # last: its victims report runs before they are stored
    print(f"\n{len(faults)} faults", *faults[:20], sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
