"""Publishing a Hugging Face Space."""
