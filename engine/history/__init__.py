"""The database of runs and conversations."""
