"""Tuning: a search for the best method for a task, which is then saved."""
