"""Phrases and table rows that the page and the commands share."""
