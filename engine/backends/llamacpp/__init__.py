"""This backend runs GGUF files through llama-cpp-python's low-level calls. It is installed only on request."""
