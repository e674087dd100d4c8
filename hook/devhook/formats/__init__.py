"""JSON, TOML and JSON Schema."""
