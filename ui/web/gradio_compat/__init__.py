"""Every reach into Gradio's internals."""
