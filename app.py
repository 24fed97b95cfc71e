"""Starts the server from a checkout, installed or not. It is also the entry point of a Space."""

from pathlib import Path

from tokenpace.ui.cli.main import start

if __name__ == "__main__":
    start(Path(__file__).resolve().parent)
