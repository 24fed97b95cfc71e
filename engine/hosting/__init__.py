"""Serves people other than the operator: it keeps visitors apart, limits what they ask for, and publishes Spaces."""
