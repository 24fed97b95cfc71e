"""The Alembic migrations that bring an older database to the current schema."""
