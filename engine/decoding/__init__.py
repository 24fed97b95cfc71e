"""Turns a prompt's tokens into a reply's, with one decode step for any backend and any number of sequences."""
