"""Carry a plan out: on a live container, or as edits to an OCI spec."""
