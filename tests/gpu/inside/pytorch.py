"""PyTorch on this container's GPUs: `compile` or `nccl`."""

import os
import shutil
import sys
import sysconfig
from importlib.util import find_spec


def skip(reason):
    print(reason)
    sys.exit(77)


if find_spec("torch"):
    import torch
    import torch.distributed
    import torch.multiprocessing
else:
    skip(f"{sys.executable} has no PyTorch")


def compiled():
    # Triton builds its launcher as a Python extension.
    has_headers = os.path.exists(f"{sysconfig.get_path('include')}/Python.h")
    if not (find_spec("triton") and (shutil.which("gcc") or shutil.which("clang")) and has_headers):
        skip("torch.compile needs Triton, a C compiler and Python's headers")

    def function(x):
        return torch.sin(x) * 2 + x

    x = torch.linspace(-3, 3, 4096)
    torch.testing.assert_close(torch.compile(function, fullgraph=True)(x.cuda()).cpu(), function(x))
    print(f"PyTorch {torch.__version__} compiled a function, which agrees with the CPU")


def all_reduce(rank, ranks):
    torch.cuda.set_device(rank)
    torch.distributed.init_process_group("nccl", "file:///tmp/ranks", world_size=ranks, rank=rank)
    values = torch.full((4096,), rank + 1.0, device="cuda")
    torch.distributed.all_reduce(values)
    torch.testing.assert_close(values.cpu(), torch.full((4096,), ranks * (ranks + 1) / 2))
    torch.distributed.destroy_process_group()


def nccl():
    if not (torch.distributed.is_available() and torch.distributed.is_nccl_available()):
        skip("this PyTorch has no NCCL")
    # The container has no other interface.
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_DEBUG="WARN")
    ranks = len(os.environ["NVIDIA_VISIBLE_DEVICES"].split(","))
    torch.multiprocessing.spawn(all_reduce, (ranks,), nprocs=ranks)
    print("an all-reduce over two GPUs" if ranks > 1 else "an all-reduce on one GPU, so with no traffic")


if __name__ == "__main__":
    if not torch.version.cuda:
        skip("this PyTorch is not built for CUDA")
    {"compile": compiled, "nccl": nccl}[sys.argv[1]]()
