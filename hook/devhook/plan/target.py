"""The public path of `Target`."""

from devhook.model.target import Target

__all__ = ["Target"]
