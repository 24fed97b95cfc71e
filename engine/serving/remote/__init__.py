"""Targets that run on an OpenAI-compatible server."""
