"""Ways to do a task (methods), and saved tasks, which are targets named `task:NAME`."""
