"""Runs requests on a server that speaks the OpenAI protocol."""
