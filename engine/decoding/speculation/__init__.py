"""Guessing tokens ahead, so that one step can check several."""
