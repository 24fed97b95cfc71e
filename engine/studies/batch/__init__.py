"""A batch runs one target over many prompts, and writes the replies to a file."""
