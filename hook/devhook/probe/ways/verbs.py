"""An adapter, through libibverbs.

Options: `port`, if only one is used; `gids`, the indices that the job names; `pkey`; and for a GID that it
does not name, `family` and `roce` as NCCL_IB_ADDR_FAMILY and NCCL_IB_ROCE_VERSION_NUM have them.
"""

import ctypes
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from devhook.linux.files import read_attribute
from devhook.probe import Trial
from devhook.probe.ways import (
    PAGE,
    Failed,
    Library,
    Page,
    Steps,
    Untried,
    call_at,
    last_error,
    only,
    pointer_at,
)
from devhook.probe.ways import verbs_abi as abi

_ACCESS = abi.ACCESS_LOCAL_WRITE | abi.ACCESS_REMOTE_WRITE
_IPV4, _LINK_LOCAL = bytes(10) + b"\xff\xff", b"\xfe\x80"
# The adapter itself gives up after half a second.
_PATIENCE = 3


class Adapter:
    def __init__(self, trial: Trial) -> None:
        self.trial, self.options = trial, trial.options

    def open(self) -> Steps:
        yield "load"
        self.verbs = Library(self.trial.libraries)
        yield "list"
        count = ctypes.c_int()
        listed = self.make("ibv_get_device_list", count)
        devices = [abi.Device.from_address(pointer_at(listed + 8 * index)) for index in range(count.value)]
        by_name = {os.fsdecode(device.name): device for device in devices}
        if self.trial.name not in by_name:
            raise Failed(f"ibv_get_device_list has {only(by_name)}")
        self.device = by_name[self.trial.name]
        yield "open"
        self.context = self.make("ibv_open_device", self.device)
        self.domain = self.make("ibv_alloc_pd", self.context)

    def make(self, function: str, *arguments: object) -> int:
        if not (made := self.verbs.call(function, *arguments, returns=ctypes.c_void_p)):
            raise Failed(f"{function}: {last_error()}")
        return int(made)

    def do(self, function: str, *arguments: object) -> None:
        if code := self.verbs.call(function, *arguments):
            raise Failed(f"{function}: {os.strerror(code) if code > 0 else last_error()}")

    def text(self, function: str, number: int) -> str:
        return os.fsdecode(self.verbs.call(function, number, returns=ctypes.c_char_p))

    def active_ports(self) -> dict[int, Any]:
        self.do("ibv_query_device", self.context, attributes := abi.DeviceAttributes())
        named = self.options.get("port")
        ports = {n: abi.Port() for n in ([int(named)] if named else range(1, attributes.phys_port_cnt + 1))}
        for number, port in ports.items():
            self.do("ibv_query_port", self.context, number, port)
        if not (active := {number: port for number, port in ports.items() if port.state == abi.PORT_ACTIVE}):
            states = (f"port {n} is {self.text('ibv_port_state_str', p.state)}" for n, p in ports.items())
            raise Failed(", ".join(states) or "it has no port")
        return active

    def gid(self, port: int, index: int) -> bytes:
        """Empty where the table has none, or none in this network namespace."""
        is_there = not self.verbs.call("ibv_query_gid", self.context, port, index, gid := abi.Gid())
        return bytes(gid) if is_there and any(gid) else b""

    def addresses(self, number: int, port: Any) -> list[Any]:
        is_roce = port.link_layer == abi.LINK_LAYER_ETHERNET
        if not (is_roce or port.flags & abi.QPF_GRH_REQUIRED):
            return [abi.Address(dlid=port.lid, port_num=number)]
        named = [int(index) for index in self.options.get("gids", "").split()]
        found = []
        for index in (named or [self._best_gid(number, port)]) if is_roce else [0]:
            if not (gid := self.gid(number, index)):
                raise Failed(f"port {number} has no GID{f' at index {index}' * bool(named)}")
            route = abi.Route(dgid=abi.Gid(*gid), sgid_index=index, hop_limit=64)
            found.append(abi.Address(grh=route, dlid=port.lid, is_global=1, port_num=number))
        return found

    def _best_gid(self, number: int, port: Any) -> int:
        """Chooses as NCCL does."""
        wants_ipv4, version = self.options.get("family") != "AF_INET6", self.options.get("roce", "2")
        best, types = ((False, False, False), 0), f"{os.fsdecode(self.device.ibdev_path)}/ports/{number}"
        for index in range(min(port.gid_tbl_len, 256)):
            if gid := self.gid(number, index):
                is_wanted = gid.startswith(_IPV4) == wants_ipv4 and not gid.startswith(_LINK_LOCAL)
                kind = version
                with suppress(OSError):
                    kind = read_attribute(f"{types}/gid_attrs/types/{index}") or kind
                best = max(best, ((True, is_wanted, kind.endswith(version)), -index))
                if all(best[0]):
                    break
        return -best[1]

    def connect(self, address: Any, mtu: int) -> tuple[int, int]:
        """Returns a queue pair that is connected to itself, and its completion queue."""
        queue = self.make("ibv_create_cq", self.context, 2, None, None, 0)
        wanted = abi.NewPair(send_cq=queue, recv_cq=queue, cap=abi.Capacity(1, 1, 1, 1), qp_type=abi.QPT_RC)
        pair = self.make("ibv_create_qp", self.domain, wanted)
        attributes = abi.PairAttributes(
            qp_access_flags=_ACCESS,
            pkey_index=int(self.options.get("pkey", 0)),
            port_num=address.port_num,
            ah_attr=address,
            path_mtu=mtu,
            dest_qp_num=abi.Pair.from_address(pair).qp_num,
            max_dest_rd_atomic=1,
            max_rd_atomic=1,
            min_rnr_timer=12,
            timeout=14,
            retry_cnt=7,
        )
        ready_to_receive = (
            abi.QP_AV | abi.QP_PATH_MTU | abi.QP_DEST_QPN | abi.QP_RQ_PSN | abi.QP_MIN_RNR_TIMER
        )
        ready_to_send = abi.QP_TIMEOUT | abi.QP_RETRY_CNT | abi.QP_RNR_RETRY | abi.QP_SQ_PSN
        for attributes.qp_state, mask in (
            (abi.QPS_INIT, abi.QP_PKEY_INDEX | abi.QP_PORT | abi.QP_ACCESS_FLAGS),
            (abi.QPS_RTR, ready_to_receive | abi.QP_MAX_DEST_RD_ATOMIC),
            (abi.QPS_RTS, ready_to_send | abi.QP_MAX_QP_RD_ATOMIC),
        ):
            self.do("ibv_modify_qp", pair, attributes, mask | abi.QP_STATE)
        return pair, queue

    def write(self, pair: int, queue: int, page: Page, region: Any) -> None:
        ctypes.memset(page.target, 0, page.HALF)
        piece = abi.Piece(page.source, page.HALF, region.lkey)
        work = abi.Work(
            sg_list=ctypes.addressof(piece),
            num_sge=1,
            opcode=abi.WR_RDMA_WRITE,
            send_flags=abi.SEND_SIGNALED,
            wr__rdma__remote_addr=page.target,
            wr__rdma__rkey=region.rkey,
        )
        operations, done = self.context + abi.Context.ops.offset, abi.Completion()
        if code := call_at(operations + abi.Operations.post_send.offset, pair, work, ctypes.c_void_p()):
            raise Failed(f"ibv_post_send: {os.strerror(abs(code))}")
        deadline = time.monotonic() + _PATIENCE
        while not (count := call_at(operations + abi.Operations.poll_cq.offset, queue, 1, done)):
            if time.monotonic() > deadline:
                raise Failed(f"the write did not complete within {_PATIENCE} s")
            time.sleep(0.0001)
        if count < 0:
            raise Failed(f"ibv_poll_cq returned {count}")
        if done.status:
            said = self.text("ibv_wc_status_str", done.status)
            raise Failed(f"the write ended with {said} (vendor's error {done.vendor_err:#x})")


def write_to_itself(trial: Trial) -> Steps:
    adapter, page = Adapter(trial), Page()
    yield from adapter.open()
    yield "register"
    region = abi.Region.from_address(adapter.make("ibv_reg_mr", adapter.domain, page.source, PAGE, _ACCESS))
    yield "port"
    for number, port in adapter.active_ports().items():
        yield "address"
        if adapter.device.transport_type == abi.TRANSPORT_IWARP:
            raise Untried("iWARP connects only through rdma_cm, which the test does not use")
        for address in adapter.addresses(number, port):
            yield "connect"
            pair, queue = adapter.connect(address, port.active_mtu)
            yield "write"
            adapter.write(pair, queue, page, region)
            yield "compare"
            page.compare()


def register_gpu_memory(trial: Trial, address: int, size: int, export: Callable[[], tuple[int, int]]) -> None:
    """By a peer-memory module or else as a DMA-BUF, whose descriptor and offset `export` returns."""
    adapter = Adapter(trial)
    for _ in adapter.open():
        pass
    try:
        adapter.make("ibv_reg_mr", adapter.domain, address, size, _ACCESS)
    except Failed as first:
        try:
            fd, offset = export()
            adapter.make("ibv_reg_dmabuf_mr", adapter.domain, offset, size, address, fd, _ACCESS)
        except Failed as second:
            raise Failed(f"{first}; and as a DMA-BUF, {second}") from None
