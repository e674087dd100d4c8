"""The monitor: it looks between starts, keeps the record that they read, and tells running jobs."""
