"""What app.py does: `tokenpace serve`, set up for a Hugging Face Space if it runs on one."""

import os
import sys
from pathlib import Path

from tokenpace.engine.devices import on_zero_gpu
from tokenpace.engine.models import supplied
from tokenpace.ui.cli.main import main


def start(root: Path) -> None:
    if not os.environ.get("SPACE_ID"):
        return main(["serve", *sys.argv[1:]])
    for variable, name in (("TOKENPACE_CONFIG", "config.toml"), (supplied.VARIABLE, "supplied")):
        if (root / name).exists():
            os.environ.setdefault(variable, str(root / name))
    if on_zero_gpu():
        import spaces  # noqa: F401 (it must come before anything else that uses torch)
    host, port = os.environ.get("GRADIO_SERVER_NAME") or "0.0.0.0", os.environ.get("GRADIO_SERVER_PORT") or "7860"
    main(["serve", "--host", host, "--port", port, "--no-browser", *sys.argv[1:]])
