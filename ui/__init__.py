"""Doors to one Engine."""
