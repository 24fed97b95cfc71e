"""Finding, fetching, converting and storing models."""
