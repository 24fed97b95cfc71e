"""Checks decide whether a reply is right. Each is one class, with one line in `registry.py`."""
