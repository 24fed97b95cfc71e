"""Draws the results of studies for the terminal, Markdown, an HTML file and the page."""
