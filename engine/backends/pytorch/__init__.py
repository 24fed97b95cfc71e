"""The PyTorch backend runs transformers' models on the CPU and on NVIDIA's GPUs."""

AMPERE = 8
"""The first major compute capability that has bf16 and the flash kernel."""
