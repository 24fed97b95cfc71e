"""Built-in presets, as TOML."""
