"""Carry a plan out on a live container, and look at the result."""
