"""All code that uses Gradio's private parts. tests/ui/web/test_gradio_compat.py fails if one of them moves."""
