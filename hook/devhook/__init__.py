"""Gives a container all of its RDMA, GPU and vGPU devices, or refuses to start it.

Imports are most of what the hook costs, so the modules on its success path do without typing,
dataclasses, re and pathlib, and import the rest where it is used. A test holds the list.
"""

__version__ = "0.1.0"
