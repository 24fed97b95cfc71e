"""Hugging Face Spaces: publishing one, and running on ZeroGPU."""
