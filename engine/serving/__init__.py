"""Takes a request to where it runs, and its run to the history."""
