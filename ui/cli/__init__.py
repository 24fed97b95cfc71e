"""The tokenpace command."""
