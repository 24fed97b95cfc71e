"""The user interfaces to the Engine: the web page, the command line and the HTTP API."""
