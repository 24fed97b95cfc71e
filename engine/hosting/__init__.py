"""Serving strangers: visitors, what they may ask for, and Spaces."""
