"""Runs GPU work on Hugging Face's ZeroGPU, which lends a GPU to a forked process for one call at a time."""
