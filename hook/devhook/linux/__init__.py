"""The kernel, thinly wrapped."""
