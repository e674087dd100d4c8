"""Fails if any of the driver is in this container."""

import ctypes
import glob
import shutil
import sys


def loads(library):
    try:
        return bool(ctypes.CDLL(library))
    except OSError:
        return False


if __name__ == "__main__":
    libraries = ("libcuda.so.1", "libnvidia-ml.so.1", "libnvidia-ptxjitcompiler.so.1")
    found = [*filter(loads, libraries), *filter(shutil.which, ["nvidia-smi"]), *glob.glob("/dev/nvidia*")]
    if found:
        sys.exit(f"a container that asked for nothing has {', '.join(found)}")
    print("a container that asks for nothing cannot load libcuda, and has no GPU")
