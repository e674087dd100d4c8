"""The soak's side of the stand-in in mishaps.c."""

import contextlib
import mmap
import os
import struct
import subprocess
import tempfile
from pathlib import Path

from tests.support.tools import need

LIBRARY, ORDERS, PRELOAD = "/run/mishaps.so", "/run/mishaps.orders", "/etc/ld.so.preload"
IDLE, PAUSED, MOMENTS = 0, 3, {"mount": 1, "exec": 2}
LAYOUT = struct.Struct("4Q")


def compile_library():
    with tempfile.TemporaryDirectory() as scratch:
        source, output = Path(__file__).with_suffix(".c"), Path(scratch, "out")
        flags = ["-shared", "-fPIC", f'-DORDERS="{ORDERS}"']
        subprocess.run([need("gcc"), *flags, "-o", output, source, "-ldl"], check=True)
        return output.read_bytes()


class Mishaps:
    def __init__(self, machine, library):
        self.machine = machine
        machine.write(LIBRARY, library, 0o755)
        machine.write(ORDERS, bytes(LAYOUT.size), 0o666)
        with machine.path(ORDERS).open("r+b") as file:
            self.orders = mmap.mmap(file.fileno(), LAYOUT.size)

    @contextlib.contextmanager
    def ordered(self, listing, departure):
        failure = (0, 0, 0)
        if listing:
            found = os.stat(self.machine.path(listing.path))
            failure = (listing.error, found.st_dev, found.st_ino)
        LAYOUT.pack_into(self.orders, 0, MOMENTS[departure.moment] if departure else IDLE, *failure)
        if listing or departure:
            self.machine.write(PRELOAD, f"{LIBRARY}\n")
        try:
            yield
        finally:
            self.machine.path(PRELOAD).unlink(missing_ok=True)

    def paused(self):
        return LAYOUT.unpack_from(self.orders)[0] == PAUSED

    def resume(self):
        struct.pack_into("Q", self.orders, 0, IDLE)
