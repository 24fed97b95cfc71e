"""Runs each request on a local device or a remote endpoint, and stores the resulting run."""
