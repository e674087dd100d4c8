"""JSON, TOML, JSON Schema and lists of hosts."""
