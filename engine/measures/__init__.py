"""Measures a target's replies: whether they are right, and what they cost in time and memory."""
