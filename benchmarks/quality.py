"""What each precision, and each int4 recipe, loses against fp32 on the built-in texts.

Every conversion runs in a capped child process, one at a time.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.common import MODEL, STORY, print_setup
from tokenpace import Engine, QualityRequest, Request, Settings
from tokenpace.engine.backends.openvino.conversion import compress
from tokenpace.engine.core.child import run_in_child
from tokenpace.engine.core.machine import available_memory
from tokenpace.engine.core.stream import Job
from tokenpace.engine.core.units import format_size

TIME_CAP_S = 1800
_PLAIN = {"mode": "int4_asym", "group_size": 64, "ratio": 1.0}
_DATA = {"calibration": "calibration"}
_AWARE = _PLAIN | _DATA | {"awq": True, "scale_estimation": True}
RECIPES: dict[str, dict[str, Any]] = {
    "g64": _PLAIN,
    "g64-symmetric": _PLAIN | {"mode": "int4_sym"},
    "g32": _PLAIN | {"group_size": 32},
    "g64-fifth-int8": _PLAIN | {"ratio": 0.8},
    "g64-awq": _PLAIN | {"awq": True},
    "g64-fifth-int8-awq": _PLAIN | {"ratio": 0.8, "awq": True},
    "g64-awq-data": _PLAIN | _DATA | {"awq": True},
    "g64-scales-data": _PLAIN | _DATA | {"scale_estimation": True},
    "g64-awq-scales-data": _AWARE,
    "g32-awq-scales-data": _AWARE | {"group_size": 32},
    "g64-fifth-int8-awq-scales-data": _AWARE | {"ratio": 0.8},
}


def measure(engine: Engine, target: str, reference: str) -> list[str]:
    report = engine.quality(QualityRequest(target=target, reference=reference))
    request = Request(target=target, prompt=STORY, settings=Settings(temperature=0, max_tokens=48, ignore_eos=True))
    runs = [engine.generate(request) for _ in range(4)][1:]
    engine.models.unload(target)
    low, high = report.ci95["kl_mean"] or (float("nan"),) * 2
    return [
        f"{report.kl_mean:.3g} ({low:.2g} to {high:.2g})",
        f"{report.kl_p99:.2g}",
        f"{report.top1_agreement:.1%}",
        f"{report.perplexity / report.reference_perplexity - 1:+.1%}",
        format_size(runs[0].model_disk_bytes),
        f"{statistics.median(run.decode_tps or 0 for run in runs):.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(RECIPES), help="recipes, or placements such as openvino/int8")
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    print_setup()
    print("| | mean KL (95%) | p99 KL | top-1 | perplexity | disk | tokens/s | compression |\n" + "|---" * 8 + "|")
    with Engine() as engine:
        for name in options.rows:
            if name not in RECIPES:
                cells = [*measure(engine, f"{options.model}@{name}", f"{options.model}@cpu/fp32"), ""]
            else:
                list(engine.models.convert(fp16 := f"{options.model}@openvino/fp16"))
                with tempfile.TemporaryDirectory(dir=engine.home) as folder:
                    output, began = str(Path(folder) / name), time.perf_counter()
                    source = str(engine.models.stored(fp16)[0].folder)
                    arguments = {"source": source, "output": output, "options": RECIPES[name]}
                    run_in_child(Job(), "convert", compress, arguments, "", available_memory() // 2, TIME_CAP_S)
                    took = time.perf_counter() - began
                    cells = [*measure(engine, output, f"{options.model}@cpu/fp32"), f"{took:.0f} s"]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
