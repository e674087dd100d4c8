"""An EFA or Slingshot adapter, through libfabric. Its option is `provider`."""

import ctypes
import os
import time

from devhook.probe import Trial
from devhook.probe.ways import PAGE, Failed, Library, Page, Steps, call_at, only, pointer_at
from devhook.probe.ways import fabric_abi as abi

# The newest whose rules this follows: 1.18.
_VERSION = 1 << 16 | 18
_ANY_ADDRESS = 2**64 - 1
_MR_MODES = abi.MR_LOCAL | abi.MR_VIRT_ADDR | abi.MR_ALLOCATED | abi.MR_PROV_KEY | abi.MR_ENDPOINT
_PATIENCE = 5
_METHODS = {name.rpartition(".")[2]: place for name, place in abi.METHODS.items()}


class Adapter:
    def __init__(self, trial: Trial, reaches_gpus: bool = False) -> None:
        self.trial, self.reaches_gpus = trial, reaches_gpus

    def open(self) -> Steps:
        yield "load"
        self.fabric = Library(self.trial.libraries)
        yield "list"
        self._find()
        yield "open"
        fabric = ctypes.c_uint64()
        self.checked("fi_fabric", self.fabric.call("fi_fabric", self.info.fabric_attr[0], fabric, None))
        self.domain = self.make("domain", fabric.value, self.info)
        vector = abi.VectorAttributes(self.info.domain_attr[0].av_type)
        self.vector = self.make("av_open", self.domain, vector)
        self.queue = self.make("cq_open", self.domain, abi.QueueAttributes(format=abi.CQ_FORMAT_CONTEXT))
        self.endpoint = self.make("endpoint", self.domain, self.info)
        self.do("bind", self.endpoint, self.vector, 0)
        self.do("bind", self.endpoint, self.queue, abi.SEND | abi.RECV)
        self.do("control", self.endpoint, abi.ENABLE, None)

    def _find(self) -> None:
        hints = abi.Info.from_address(self.fabric.call("fi_dupinfo", None, returns=ctypes.c_void_p))
        hints.caps, hints.mode = abi.MSG | abi.HMEM * self.reaches_gpus, abi.CONTEXT | abi.CONTEXT2
        hints.ep_attr[0].type = abi.EP_RDM
        hints.domain_attr[0].mr_mode = _MR_MODES | abi.MR_HMEM * self.reaches_gpus
        hints.fabric_attr[0].prov_name = provider = self.trial.options["provider"].encode()
        version, place = min(self.fabric.call("fi_version"), _VERSION), ctypes.c_void_p()
        status = self.fabric.call("fi_getinfo", version, None, None, 0, hints, place)
        self.checked(f"fi_getinfo for {provider.decode()}{' with FI_HMEM' * self.reaches_gpus}", status)
        address, names = place.value, dict[str, None]()
        while address:
            self.info = abi.Info.from_address(address)
            name = os.fsdecode(self.info.domain_attr[0].name or b"").removesuffix("-rdm")
            if name == self.trial.name:
                return
            address, names[name] = self.info.next, None
        raise Failed(f"fi_getinfo has {only(names)}")

    def checked(self, function: str, status: int) -> int:
        if status < 0:
            said = self.fabric.call("fi_strerror", -status, returns=ctypes.c_char_p)
            raise Failed(f"{function}: {os.fsdecode(said)}")
        return status

    def call(self, method: str, owner: int, *arguments: object) -> int:
        """Those that return 64 bits have no use for the upper half here."""
        table, function = _METHODS[method]
        return int(call_at(pointer_at(owner + 8 * table) + 8 * function, owner, *arguments))

    def do(self, method: str, owner: int, *arguments: object) -> int:
        return self.checked(f"fi_{method}", self.call(method, owner, *arguments))

    def make(self, method: str, owner: int, attributes: object) -> int:
        self.do(method, owner, attributes, made := ctypes.c_uint64(), None)
        return made.value

    def register(self, address: int, size: int, interface: int = 0, ordinal: int = 0) -> int:
        """Returns the region's descriptor."""
        piece, region = (ctypes.c_uint64 * 2)(address, size), ctypes.c_uint64()
        wanted = abi.RegionAttributes(
            ctypes.addressof(piece), 1, abi.SEND | abi.RECV, iface=interface, device=ordinal
        )
        self.do("regattr", self.domain, wanted, 0, region)
        if self.info.domain_attr[0].mr_mode & abi.MR_ENDPOINT:
            self.do("bind", region.value, self.endpoint, 0)
            self.do("control", region.value, abi.ENABLE, None)
        return int(abi.Region.from_address(region.value).mem_desc or 0)

    def own_address(self) -> int:
        name, size, address = ctypes.create_string_buffer(256), ctypes.c_size_t(256), ctypes.c_uint64()
        self.do("getname", self.endpoint, name, size)
        if self.do("insert", self.vector, name, 1, address, 0, None) != 1:
            raise Failed("fi_av_insert did not take the adapter's own address")
        return address.value

    def exchange(self, page: Page, descriptor: int, address: int) -> None:
        # The provider may use these until each has completed.
        self._contexts = [ctypes.create_string_buffer(128) for _ in range(2)]
        waiting = [("recv", page.target, _ANY_ADDRESS), ("send", page.source, address)]
        deadline, completed = time.monotonic() + _PATIENCE, 0
        while completed < 2:
            for method, place, peer in waiting[:1]:
                context = self._contexts[len(waiting) - 1]
                status = self.call(method, self.endpoint, place, page.HALF, descriptor, peer, context)
                if status != -abi.EAGAIN:
                    self.checked(f"fi_{method}", status)
                    del waiting[0]
            completed += self._completions()
            if time.monotonic() > deadline:
                raise Failed(f"the message did not arrive within {_PATIENCE} s")

    def _completions(self) -> int:
        status = self.call("read", self.queue, ctypes.c_void_p(), 1)
        if status == -abi.EAVAIL:
            self.do("readerr", self.queue, error := abi.Error(), 0)
            self.checked(f"the message failed with the provider's error {error.prov_errno}", -abs(error.err))
        return 0 if status == -abi.EAGAIN else self.checked("fi_cq_read", status)


def send_to_itself(trial: Trial) -> Steps:
    adapter, page = Adapter(trial), Page()
    yield from adapter.open()
    yield "register"
    descriptor = adapter.register(page.source, PAGE)
    yield "connect"
    address = adapter.own_address()
    yield "write"
    adapter.exchange(page, descriptor, address)
    yield "compare"
    page.compare()


def register_gpu_memory(trial: Trial, address: int, size: int, is_cuda: bool, ordinal: int) -> None:
    adapter = Adapter(trial, reaches_gpus=True)
    for _ in adapter.open():
        pass
    adapter.register(address, size, abi.HMEM_CUDA if is_cuda else abi.HMEM_ROCR, ordinal)
