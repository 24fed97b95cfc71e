"""One prompt on several targets, and votes on the replies."""
