"""From a prompt's tokens to a reply's: one step, for any backend and any number of sequences."""
