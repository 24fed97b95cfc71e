"""The real exporter, forked from a process that has imported it: importing takes far longer than a tiny export."""

import json
import os
import subprocess
import sys

from tests.support import ROOT
from tokenpace.engine.backends.openvino import exporter


class WarmExporter:
    def __init__(self):
        self._process = None

    def serves(self, function, arguments):
        usual = exporter.libraries_folder(exporter.USUAL_TRANSFORMERS)
        return function is exporter.export and arguments["libraries"] == str(usual)

    def run(self, arguments):
        """False if the export failed."""
        self._process = self._process or subprocess.Popen(
            [sys.executable, "-m", __name__, arguments["libraries"]],
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        print(json.dumps(arguments), file=self._process.stdin, flush=True)
        return self._process.stdout.readline().strip() == "0"

    def close(self):
        if self._process:
            self._process.kill()
            self._process.communicate()


def serve(folder):
    statuses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    exporter.use_libraries(folder)
    exporter.use_libraries = lambda folder: None
    from optimum.exporters.openvino import main_export  # noqa: F401
    from optimum.intel import OVConfig  # noqa: F401

    for line in sys.stdin:
        if not (pid := os.fork()):
            try:
                exporter.export(print, **json.loads(line))
                os._exit(0)
            finally:
                os._exit(1)
        print(os.waitpid(pid, 0)[1], file=statuses, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
