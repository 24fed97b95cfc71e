"""llama.cpp, through llama-cpp-python's low-level calls. It is an optional part, installed on request."""
