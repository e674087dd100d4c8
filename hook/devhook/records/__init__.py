"""What the hook leaves for `ps`, `metrics` and `why`."""
