"""Simulated hosts with one thing wrong or unusual."""

from devhook.samples.builder import SimulatedHost

EMPTY_GID = ":".join(["0000"] * 8)
NVLINK_CARD = [f"0000:05:00.{function}" for function in range(4)]


def entry(host, name):
    """An adapter's directory in sysfs."""
    return next(path for path in host.files if path.endswith(f"/infiniband/{name}/uevent")).removesuffix(
        "/uevent"
    )


def set_port(host, *names, **attributes):
    for name in names:
        host.write(f"{entry(host, name)}/ports/1", **attributes)
    return host


def unplug(host, *names):
    return set_port(host, *names, state="1: DOWN")


def roce(*gids):
    """One RoCE adapter, whose GID table starts with these."""
    host = SimulatedHost()
    name = host.mellanox("0000:03:00.0", link_layer="Ethernet", management=("umad",))
    table = dict(enumerate((*gids, EMPTY_GID, EMPTY_GID)))
    host.write(f"{entry(host, name)}/ports/1/gids", **{str(index): gid for index, gid in table.items()})
    return host


def efa(rdma_ucm=True):
    host = SimulatedHost()
    path = host.function("0000:10:1b.0", "1d0f:efa0", "0x020000", "efa")
    host.rdma_device(path, "efa_0", link_layer="Unknown", management=())
    host.write(entry(host, "efa_0"), node_guid="0000:0000:0000:0000")
    for path in (
        () if rdma_ucm else ("/sys/devices/virtual/misc", "/sys/class/misc", "/dev/infiniband/rdma_cm")
    ):
        host.remove(path)
    return host


def omni_path():
    host = SimulatedHost()
    for number, bdf in enumerate(("0000:18:00.0", "0000:86:00.0")):
        name = f"hfi1_{number}"
        host.rdma_device(host.function(bdf, "8086:24f0", "0x020800", "hfi1"), name)
        host.write(f"/sys/devices/virtual/hfi1_user/{name}", dev=f"495:{number}")
        host.link(f"/sys/class/hfi1_user/{name}", f"/sys/devices/virtual/hfi1_user/{name}")
        host.node(f"/dev/{name}", 495, number)
    return host


def hgx_b200(adapters=("0000:18:00.0", "0000:40:00.0")):
    """mlx5_0 to mlx5_3 manage NVLink, and only the first has the mark."""
    host = SimulatedHost()
    for bdf in (*NVLINK_CARD, *adapters):
        host.mellanox(bdf)
    host.write(
        host.functions[NVLINK_CARD[0]],
        vpd="\x02\x10\x00ConnectX-7\x00VA\x20MLX:MN=MLNX:SMDL=SW_MNG:MODL=C7010Z",
    )
    return host
