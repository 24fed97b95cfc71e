"""PyTorch through transformers, on processors and on NVIDIA's GPUs."""

FIRST_GPU_WITH_BF16 = 8
"""The major number of its compute capability."""
