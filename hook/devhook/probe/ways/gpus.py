"""A GPU, through CUDA's driver API or through HIP.

Its name is its BDF, or its number among the job's GPUs. The option `alone` is the UUID of a MIG instance, of
which CUDA shows a process only one.
"""

import ctypes
import os
from collections.abc import Callable

from devhook.probe import CUDA, FABRIC, Trial
from devhook.probe.ways import Failed, Library, Page, Steps, Untried, fabric, verbs

# The driver maps memory for an adapter in whole pages of this size.
_GPU_PAGE = 2 << 20
_JIT_IS_DISABLED, _AS_DMA_BUF = 223, 1
_TO_DEVICE, _TO_HOST = 1, 2
_THREADS = Page.HALF // 4
# Each thread inverts one word. Every driver since CUDA 9 compiles this, for any GPU since Maxwell.
PTX = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry invert(.param .u64 words)
{
    .reg .u32 thread, word;
    .reg .u64 place;
    ld.param.u64 place, [words];
    mov.u32 thread, %tid.x;
    mad.wide.u32 place, thread, 4, place;
    ld.u32 word, [place];
    not.b32 word, word;
    st.u32 [place], word;
    ret;
}
"""


def run_kernel(trial: Trial) -> Steps:
    def do(function: str, *arguments: object) -> None:
        if status := cuda.call(function, *arguments):
            name, meaning = ctypes.c_char_p(), ctypes.c_char_p()
            cuda.call("cuGetErrorName", status, name), cuda.call("cuGetErrorString", status, meaning)
            raise (Untried if status == _JIT_IS_DISABLED else Failed)(
                _error(function, status, name.value, meaning.value)
            )

    def export() -> tuple[int, int]:
        do("cuMemGetHandleForAddressRange", fd := ctypes.c_int(), memory.value, _GPU_PAGE, _AS_DMA_BUF, 0)
        return fd.value, 0

    if alone := trial.options.get("alone"):
        os.environ["CUDA_VISIBLE_DEVICES"] = alone
    gpu, page = ctypes.c_int(), Page()
    context, memory, module, kernel = (ctypes.c_uint64() for _ in range(4))
    yield "load"
    cuda = Library(trial.libraries)
    yield "initialise"
    do("cuInit", 0)
    yield "list"
    if trial.name.isdecimal():
        do("cuDeviceGet", gpu, int(trial.name))
    else:
        do("cuDeviceGetByPCIBusId", gpu, trial.name.encode())
    yield "context"
    do("cuDevicePrimaryCtxRetain", context, gpu.value)
    do("cuCtxSetCurrent", context.value)
    yield "allocate"
    do("cuMemAlloc_v2", memory, _GPU_PAGE)
    yield "copy"
    do("cuMemcpyHtoD_v2", memory.value, page.source, page.HALF)
    yield "kernel"
    do("cuModuleLoadData", module, PTX)
    do("cuModuleGetFunction", kernel, module.value, b"invert")
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(memory))
    do("cuLaunchKernel", kernel.value, 1, 1, 1, _THREADS, 1, 1, 0, None, parameters, None)
    do("cuCtxSynchronize")
    yield "compare"
    do("cuMemcpyDtoH_v2", page.target, memory.value, page.HALF)
    page.compare(bytes(255 - byte for byte in page.sent))
    yield from _share(trial, memory.value, gpu.value, export)


def copy_and_back(trial: Trial) -> Steps:
    def do(function: str, *arguments: object) -> None:
        if status := hip.call(function, *arguments):
            words = ("hipGetErrorName", "hipGetErrorString")
            name, meaning = (hip.call(each, status, returns=ctypes.c_char_p) for each in words)
            raise Failed(_error(function, status, name, meaning))

    def export() -> tuple[int, int]:
        fd, offset, function = ctypes.c_int(), ctypes.c_uint64(), "hsa_amd_portable_export_dmabuf"
        if status := hip.call(function, memory.value, _GPU_PAGE, fd, offset):
            raise Failed(f"{function}: error {status:#x}")
        return fd.value, offset.value

    memory, page = ctypes.c_uint64(), Page()
    yield "load"
    hip = Library(trial.libraries)
    yield "initialise"
    do("hipInit", 0)
    yield "list"
    do("hipSetDevice", int(trial.name))
    yield "allocate"
    do("hipMalloc", memory, _GPU_PAGE)
    yield "copy"
    do("hipMemcpy", memory.value, page.source, page.HALF, _TO_DEVICE)
    do("hipMemcpy", page.target, memory.value, page.HALF, _TO_HOST)
    yield "compare"
    page.compare()
    yield from _share(trial, memory.value, int(trial.name), export)


def _error(function: str, status: int, name: bytes | None, meaning: bytes | None) -> str:
    words = map(os.fsdecode, dict.fromkeys(filter(None, (name, meaning))))
    return f"{': '.join([function, *words])} ({status})"


def _share(trial: Trial, address: int, ordinal: int, export: Callable[[], tuple[int, int]]) -> Steps:
    """In the GPU's own process, since in exclusive mode a GPU takes only one."""
    if peer := trial.peer:
        yield "gpudirect"
        try:
            if peer.way == FABRIC:
                fabric.register_gpu_memory(peer, address, _GPU_PAGE, trial.way == CUDA, ordinal)
            else:
                verbs.register_gpu_memory(peer, address, _GPU_PAGE, export)
        except Failed as error:
            raise Failed(f"with {peer.name}, {error}") from None
