"""Many requests, one stored result."""
