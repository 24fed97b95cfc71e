"""Many prompts in, one file of results out."""
