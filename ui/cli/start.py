"""Runs `tokenpace serve` for app.py, set up for a Hugging Face Space if it runs on one."""

import os
import sys
from pathlib import Path

from tokenpace.engine.core.environment import environment
from tokenpace.ui.cli.main import main


def start(root: Path) -> None:
    variables = environment()
    if not variables.on_a_space:
        return main(["serve", *sys.argv[1:]])
    for variable, name in (("TOKENPACE_CONFIG", "config.toml"), ("TOKENPACE_SUPPLIED", "supplied")):
        if (root / name).exists():
            os.environ.setdefault(variable, str(root / name))
    if variables.zero_gpu:
        import spaces  # noqa: F401 (it must come before anything else that uses torch)
    host, port = variables.space_host, variables.space_port
    main(["serve", "--host", host, "--port", port, "--no-browser", *sys.argv[1:]])
