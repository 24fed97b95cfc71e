"""Serves /v1/responses. It keeps no state, so each request holds its whole conversation."""
