"""Gives a container all of its RDMA, GPU and vGPU devices, or refuses to start it.

Imports are most of what a start costs, so what only some starts need is imported where it is used.
"""

__version__ = "0.3.0"
