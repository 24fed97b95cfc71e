"""An evaluation finds which model, prompt and precision does a task, how fast, and for how many people."""
