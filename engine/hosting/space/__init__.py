"""Builds and publishes a Hugging Face Space."""
