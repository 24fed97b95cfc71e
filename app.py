"""Starts the server from a checkout, installed or not."""

import sys

from tokenpace.ui.cli.main import main

if __name__ == "__main__":
    main(["serve", *sys.argv[1:]])
