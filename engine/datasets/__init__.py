"""Prompt sets: the one reader that every study uses."""
