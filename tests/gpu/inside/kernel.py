"""Runs churn.ptx through CUDA's driver API: `ptx` or `cubin` checks it, and `load SHARE` keeps it running."""

import ctypes
import os
import select
import sys
import time
from ctypes import addressof, byref, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path

PTX = Path(__file__).with_name("churn.ptx").read_bytes() + b"\0"
CU_JIT_INPUT_PTX = 1
BLOCKS, THREADS = 512, 256

cuda = ctypes.CDLL("libcuda.so.1")


def call(function, *arguments):
    if status := getattr(cuda, function)(*arguments):
        name = c_char_p()
        cuda.cuGetErrorName(status, byref(name))
        sys.exit(f"{function}: {(name.value or b'error').decode()} ({status})")


def made(kind, function, *arguments):
    """For the calls whose first argument takes their result."""
    result = kind()
    call(function, byref(result), *arguments)
    return result


def open_gpu():
    call("cuInit", 0)
    if (count := made(c_int, "cuDeviceGetCount").value) != 1:
        sys.exit(f"CUDA sees {count} GPUs, and one was asked for")
    call("cuCtxSetCurrent", made(c_void_p, "cuDevicePrimaryCtxRetain", made(c_int, "cuDeviceGet", 0)))


def cubin():
    state, image, size = c_void_p(), c_void_p(), c_size_t()
    call("cuLinkCreate_v2", 0, None, None, byref(state))
    call("cuLinkAddData_v2", state, CU_JIT_INPUT_PTX, PTX, c_size_t(len(PTX)), b"churn.ptx", 0, None, None)
    call("cuLinkComplete", state, byref(image), byref(size))
    return ctypes.string_at(image, size.value)


class Kernel:
    def __init__(self, image):
        module = made(c_void_p, "cuModuleLoadData", image)
        self.function = made(c_void_p, "cuModuleGetFunction", module, b"churn")
        self.results = (c_uint32 * (BLOCKS * THREADS))()
        self.size = c_size_t(ctypes.sizeof(self.results))
        self.memory = made(c_uint64, "cuMemAlloc_v2", self.size)

    def run(self, rounds):
        count = c_uint32(rounds)
        parameters = (c_void_p * 2)(addressof(self.memory), addressof(count))
        call("cuLaunchKernel", self.function, BLOCKS, 1, 1, THREADS, 1, 1, 0, None, parameters, None)
        call("cuCtxSynchronize")

    def check(self):
        # Random, so that what an earlier run left in the GPU's memory is unlikely to be right.
        rounds = 3 + int.from_bytes(os.urandom(1), "big")
        self.run(rounds)
        call("cuMemcpyDtoH_v2", self.results, self.memory, self.size)
        factor, offset = 1, 0
        for _ in range(rounds):
            factor, offset = factor * 1664525 % 2**32, (offset * 1664525 + 1013904223) % 2**32
        for index, found in enumerate(self.results):
            if found != (expected := (index * factor + offset) % 2**32):
                sys.exit(f"wrong result: thread {index} gave {found}, not {expected}")

    def load(self, share):
        """Keeps the GPU busy for this share of the time, until standard input closes."""
        pause = 0
        while not select.select([sys.stdin], [], [], pause)[0]:
            began = time.monotonic()
            self.run(1_000_000)
            pause = (time.monotonic() - began) * (1 / share - 1)


def main(mode, share=None):
    open_gpu()
    kernel = Kernel(cubin() if mode == "cubin" else PTX)
    if mode == "load":
        kernel.load(float(share))
    else:
        kernel.check()
        print(f"{BLOCKS * THREADS} right results from the {mode}, as uid {os.getuid()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
