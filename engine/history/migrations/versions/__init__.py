"""One migration for each schema version. A released migration must never change."""
