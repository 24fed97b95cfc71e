"""All code that uses Gradio's private API. tests/ui/web/test_gradio_compat.py fails if Gradio changes any of it."""
