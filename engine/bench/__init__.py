"""Repeated, controlled timing."""
