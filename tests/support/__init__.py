import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"


def start_command(*arguments, env=None, **options):
    command = [sys.executable, "-m", "tokenpace", *map(str, arguments)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    return subprocess.Popen(command, env={**os.environ, "PYTHONPATH": str(ROOT), **(env or {})}, **streams, **options)


def run_command(*arguments, stdin="", **options):
    with start_command(*arguments, stdin=subprocess.PIPE, **options) as process:
        out, err = process.communicate(stdin, timeout=300)
    return subprocess.CompletedProcess(arguments, process.returncode, out, err)


def run_with_optimum(program):
    """What it prints, in the environment that `pip install optimum-intel` would give."""
    from tokenpace.engine.backends.openvino.exporter import install_libraries
    from tokenpace.engine.core.stream import Job

    start = f"import sys; sys.path.insert(0, {str(install_libraries(Job()))!r}); sys.modules['kernels'] = None\n"
    ran = subprocess.run([sys.executable, "-X", "utf8", "-c", start + program], capture_output=True)
    assert ran.returncode == 0, ran.stderr.decode()
    return ran.stdout.decode()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result
