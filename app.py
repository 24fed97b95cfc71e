"""Starts the server. This is also the entry point of a Hugging Face Space."""

import sys

from tokenpace.ui.cli.main import main

if __name__ == "__main__":
    main(["serve", *sys.argv[1:]])
