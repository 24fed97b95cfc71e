"""Turns messages into tokens, and tokens back into text."""
