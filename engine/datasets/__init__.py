"""Reads the prompts and cases of every study, from a file or a list."""
