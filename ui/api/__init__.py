"""The OpenAI protocol, health and metrics, on the page's port."""
