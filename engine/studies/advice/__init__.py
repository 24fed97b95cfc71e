"""Measures the ways to run a model here, and recommends one."""
