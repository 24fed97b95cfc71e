"""The ASGI app that the page and the API share."""
