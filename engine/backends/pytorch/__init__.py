"""PyTorch through transformers, on processors and on NVIDIA's GPUs."""
