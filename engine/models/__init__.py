"""Finds, fetches, converts and stores models."""
