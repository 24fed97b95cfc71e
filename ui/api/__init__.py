"""Serves OpenAI's and Anthropic's protocols, health and metrics on the page's port."""
