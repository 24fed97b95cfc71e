"""Exports models with optimum-intel, which runs in a child process with libraries of its own."""
