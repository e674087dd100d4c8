"""The system calls that tests need and Python 3.11 lacks, apart from the product's own."""

import ctypes
import os

MS_BIND, MS_REC = 1 << 12, 1 << 14
MNT_DETACH = 2
CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000

libc = ctypes.CDLL(None, use_errno=True)


def checked(result, subject):
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), subject)


def mount(source, target, kind="", flags=0, options=""):
    names = (os.fsencode(text) or None for text in (source, target, kind))
    checked(libc.mount(*names, ctypes.c_ulong(flags), options.encode() or None), target)


def unshare(flags):
    checked(libc.unshare(flags), "unshare")
