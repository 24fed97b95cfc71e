"""The records and errors that every other layer shares."""
