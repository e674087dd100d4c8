"""Simulated hosts: stand-ins for hardware, laid out as the kernel lays out the real thing."""

import os
from collections import Counter
from collections.abc import Sequence

from devhook.model import Json
from devhook.snapshot import FORMAT

DRIVER_VERSION = "550.54.15"
# Dynamic on a real host. These are far from what a test machine has, so a container that opens one
# finds no driver behind it.
MAJORS = {"infiniband": 490, "vfio": 501, "vfio-dev": 502, "nvidia-uvm": 503, "nvidia-caps": 504}
MAJORS |= {"nvidia-caps-imex-channels": 505, "nvidia-nvswitch": 506, "nvidia-fs": 507, "gdrdrv": 508}
KFD_MAJOR, CXI_MAJOR = 496, 497
KFD_TOPOLOGY = "/sys/devices/virtual/kfd/kfd/topology/nodes"


class SimulatedHost:
    def __init__(self, description: str = "") -> None:
        self.description = description
        self.directories: set[str] = set()
        self.files: dict[str, str] = {}
        self.links: dict[str, str] = {}
        self.nodes: dict[str, Json] = {}
        self.nvml: list[Json] = []
        self.policy: Json | None = None
        self.functions: dict[str, str] = {}
        self._numbers: Counter[str] = Counter()

    def snapshot(self) -> Json:
        tree = {"files": self.files, "links": self.links, "nodes": self.nodes}
        snapshot = {
            "format": FORMAT,
            "description": self.description,
            "directories": sorted(self.directories),
            **tree,
        }
        extras = {"nvml": {"gpus": self.nvml} if self.nvml else None, "policy": self.policy}
        return snapshot | {key: value for key, value in extras.items() if value is not None}

    def write(self, directory: str, **attributes: object) -> None:
        self.files |= {f"{directory}/{name}": f"{value}\n" for name, value in attributes.items()}

    def link(self, path: str, target: str) -> None:
        self.links[path] = os.path.relpath(target, os.path.dirname(path))

    def node(self, path: str, major: int, minor: int, mode: int = 0o666) -> None:
        self.nodes[path] = {"major": major, "minor": minor, "mode": mode, "uid": 0, "gid": 0}

    def remove(self, path: str) -> None:
        """Take away a path and all below it."""
        for table in (self.files, self.links, self.nodes):
            for gone in [key for key in table if key == path or key.startswith(f"{path}/")]:
                del table[gone]

    def _next(self, series: str) -> int:
        self._numbers[series] += 1
        return self._numbers[series] - 1

    def _class_device(self, path: str, node: str, major: int, minor: int, mode: int = 0o666) -> None:
        *_, subsystem, name = path.split("/")
        self.write(path, dev=f"{major}:{minor}", uevent=f"MAJOR={major}\nMINOR={minor}\nDEVNAME={node}")
        self.link(f"/sys/class/{subsystem}/{name}", path)
        self.node(f"/dev/{node}", major, minor, mode)

    def function(
        self,
        bdf: str,
        pci_id: str,
        pci_class: str,
        driver: str,
        bridges: Sequence[str] = (),
        numa: int = 0,
        physfn: str = "",
    ) -> str:
        root = (bridges[0] if bridges else bdf).rpartition(":")[0]
        path = "/".join([f"/sys/devices/pci{root}", *bridges, bdf])
        if physfn:
            path = f"{os.path.dirname(self.functions[physfn])}/{bdf}"
            self.link(f"{path}/physfn", self.functions[physfn])
            self.link(f"{self.functions[physfn]}/virtfn{self._next(physfn)}", path)
        vendor, model = pci_id.split(":")
        self.write(path, vendor=f"0x{vendor}", device=f"0x{model}", numa_node=numa, **{"class": pci_class})
        self.link(f"/sys/bus/pci/devices/{bdf}", path)
        if driver:
            self.link(f"{path}/driver", f"/sys/bus/pci/drivers/{driver}")
            self.link(f"/sys/bus/pci/drivers/{driver}/{bdf}", path)
        self.functions[bdf] = path
        return path

    def mellanox(
        self,
        bdf: str,
        ports: int = 1,
        link_layer: str = "InfiniBand",
        management: Sequence[str] = ("umad", "issm"),
        driver: str = "mlx5_core",
        bridges: Sequence[str] = (),
        numa: int = 0,
        state: str = "4: ACTIVE",
    ) -> str:
        model = "15b3:1003" if driver == "mlx4_core" else "15b3:101b"
        infiniband = link_layer == "InfiniBand"
        path = self.function(bdf, model, "0x020700" if infiniband else "0x020000", driver, bridges, numa)
        kind = "ib" if infiniband else "eth"
        self.write(f"{path}/net/{kind}{self._next(kind)}", operstate="up")
        name = f"{driver[:4]}_{self._next(driver)}"
        self.rdma_device(path, name, ports, link_layer, management, state)
        return name

    def rdma_device(
        self,
        parent: str,
        name: str,
        ports: int = 1,
        link_layer: str = "InfiniBand",
        management: Sequence[str] = ("umad", "issm"),
        state: str = "4: ACTIVE",
    ) -> None:
        """`parent` is a function's directory, a scalable function's, or /sys/devices/virtual."""
        device = f"{parent}/infiniband/{name}"
        guid = f"b859:9f03:00d4:{self._next('guid'):04x}"
        self.write(device, uevent=f"NAME={name}", node_guid=guid, fw_ver="20.43.1014")
        self.link(f"/sys/class/infiniband/{name}", device)
        self._rdma_entry(f"{parent}/infiniband_verbs", "uverbs", self._next("uverbs"), ibdev=name)
        for port in range(1, ports + 1):
            self.write(
                f"{device}/ports/{port}", state=state, link_layer=link_layer, rate="200 Gb/sec (4X HDR)"
            )
            number = self._next("mad") if management else 0
            for role in management:
                self._rdma_entry(f"{parent}/infiniband_mad", role, number, ibdev=name, port=port)
        self.write("/sys/class/infiniband_verbs", abi_version=6)
        self.write("/sys/class/infiniband_mad", abi_version=5)
        self._class_device("/sys/devices/virtual/misc/rdma_cm", "infiniband/rdma_cm", 10, 58)

    def _rdma_entry(self, directory: str, role: str, number: int, **attributes: object) -> None:
        first, fixed, mode = {"umad": (0, 64, 0o600), "issm": (64, 64, 0o600), "uverbs": (192, 32, 0o666)}[
            role
        ]
        # Past the fixed range, the kernel moves to a dynamic major.
        numbers = (
            (231, first + number) if number < fixed else (MAJORS["infiniband"] + first // 64, number - fixed)
        )
        self._class_device(f"{directory}/{role}{number}", f"infiniband/{role}{number}", *numbers, mode)
        self.write(f"{directory}/{role}{number}", **attributes)

    def nvidia_driver(self, libraries: str = "/usr/lib64", programs: str = "/usr/bin") -> None:
        self.write("/sys/module/nvidia", version=DRIVER_VERSION)
        self.write("/sys/module/nvidia_peermem", version=DRIVER_VERSION)
        majors = "".join(f"{number} {name}\n" for name, number in MAJORS.items())
        self.files["/proc/devices"] = f"Character devices:\n195 nvidia\n{majors}\nBlock devices:\n"
        self.node("/dev/nvidiactl", 195, 255)
        self.node("/dev/nvidia-uvm", MAJORS["nvidia-uvm"], 0)
        self.node("/dev/nvidia-uvm-tools", MAJORS["nvidia-uvm"], 1)
        for stem, soname in (("libcuda", 1), ("libnvidia-ml", 1), ("libnvidia-nvvm", 4), ("libnvcuvid", 1)):
            self.files[f"{libraries}/{stem}.so.{DRIVER_VERSION}"] = ""
            self.links[f"{libraries}/{stem}.so.{soname}"] = f"{stem}.so.{DRIVER_VERSION}"
        self.files[f"{programs}/nvidia-smi"] = ""

    def gpu(
        self,
        bdf: str,
        model: str = "Tesla T4",
        pci_id: str = "10de:1eb8",
        minor: int | None = None,
        bridges: Sequence[str] = (),
        numa: int = 0,
    ) -> str:
        index = self._next("gpu")
        minor = index if minor is None else minor
        uuid = f"GPU-5a3c9e1{index:x}-7b2d-4f60-8c11-0d9e8f7a6b5c"
        path = self.function(bdf, pci_id, "0x030200", "nvidia", bridges, numa)
        fields = {
            "Model": model,
            "GPU UUID": uuid,
            "Bus Location": bdf,
            "Device Minor": minor,
            "GPU Excluded": "No",
        }
        self.write(
            f"/proc/driver/nvidia/gpus/{bdf}",
            information="\n".join(f"{k}: \t {v}" for k, v in fields.items()),
        )
        self.node(f"/dev/nvidia{minor}", 195, minor)
        self._drm_nodes(path)
        self.nvml.append({"index": index, "bdf": bdf, "uuid": uuid, "migs": []})
        return uuid

    def _drm_nodes(self, parent: str) -> int:
        """Returns the render node's minor."""
        card = self._next("drm")
        for name, minor in ((f"card{card}", card), (f"renderD{128 + card}", 128 + card)):
            self._class_device(f"{parent}/drm/{name}", f"dri/{name}", 226, minor, 0o660)
        return 128 + card

    def mig(self, gpu: int, gi: int, ci: int = 0) -> str:
        """An instance on the GPU with this index and minor."""
        instance, first = f"/proc/driver/nvidia/capabilities/gpu{gpu}/mig/gi{gi}", 3 + 135 * gpu + 9 * gi
        for directory, minor in ((instance, first), (f"{instance}/ci{ci}", first + 1 + ci)):
            self.write(
                directory, access=f"DeviceFileMinor: {minor}\nDeviceFileMode: 292\nDeviceFileModify: 1"
            )
            self.node(f"/dev/nvidia-caps/nvidia-cap{minor}", MAJORS["nvidia-caps"], minor, 0o444)
        migs, uuid = self.nvml[gpu]["migs"], f"MIG-c0ffee{self._next('mig'):02x}-1d2e-5f30-9a41-b5c6d7e8f901"
        migs.append({"index": len(migs), "uuid": uuid, "gi": gi, "ci": ci})
        return uuid

    def amd_gpu(
        self, bdf: str, partitions: int = 1, slots: int = 1, bridges: Sequence[str] = (), numa: int = 0
    ) -> list[str]:
        """An MI300X with nodes for `slots` partitions. Returns the names of the render nodes in use."""
        path = self.function(bdf, "1002:74a1", "0x120000", "amdgpu", bridges, numa)
        if not self._numbers["kfd"]:
            self._class_device("/sys/devices/virtual/kfd/kfd", "kfd", KFD_MAJOR, 0, 0o660)
            self._kfd_node(cpu_cores_count=64, location_id=0, domain=0, drm_render_minor=0)
        serial = 0xD7C45E9A3B120F00 + self._next("amd")
        mode = {1: "SPX", 2: "DPX", 4: "QPX"}.get(partitions, "CPX")
        self.write(path, unique_id=f"{serial:016x}", product_name="AMD Instinct MI300X")
        self.write(path, current_compute_partition=mode, current_memory_partition="NPS1")
        others = (
            f"/sys/devices/platform/amdgpu_xcp_{self._next('xcp')}" for _ in range(max(partitions, slots) - 1)
        )
        minors = [self._drm_nodes(parent) for parent in (path, *others)][:partitions]
        domain, bus, slot, function = (int(part, 16) for part in bdf.replace(".", ":").split(":"))
        for number, minor in enumerate(minors):
            location = bus << 8 | slot << 3 | function | number
            self._kfd_node(
                gfx_target_version=90402,
                location_id=location,
                domain=domain,
                drm_render_minor=minor,
                unique_id=serial,
            )
        return [f"renderD{minor}" for minor in minors]

    def _kfd_node(self, **properties: int) -> None:
        text = "\n".join(f"{name} {value}" for name, value in properties.items())
        self.write(f"{KFD_TOPOLOGY}/{self._next('kfd')}", properties=text)

    def cassini(self, bdf: str, bridges: Sequence[str] = (), numa: int = 0, physfn: str = "") -> str:
        """A Slingshot NIC. Its number is the order in which it was probed."""
        path = self.function(
            bdf, "1590:0372" if physfn else "17db:0501", "0x020000", "cxi_ss1", bridges, numa, physfn
        )
        number = self._next("cxi")
        name = f"cxi{number}"
        self.write(f"{path}/cxi/{name}", uevent="")
        self.link(f"/sys/class/cxi/{name}", f"{path}/cxi/{name}")
        self._class_device(f"{path}/cxi_user/{name}", name, CXI_MAJOR, number)
        self.write(f"{path}/properties", link=int(not physfn), speed=0 if physfn else 200000)
        self.write(f"{path}/net/hsn{number}", operstate="up")
        return name

    def join_group(self, path: str, group: int) -> None:
        self.link(f"{path}/iommu_group", f"/sys/kernel/iommu_groups/{group}")
        self.link(f"/sys/kernel/iommu_groups/{group}/devices/{os.path.basename(path)}", path)

    def vfio_device(self, path: str, group: int, iommufd: bool = False) -> None:
        self.join_group(path, group)
        self._class_device(
            f"/sys/devices/virtual/vfio/{group}", f"vfio/{group}", MAJORS["vfio"], self._next("vfio"), 0o600
        )
        self._class_device("/sys/devices/virtual/misc/vfio", "vfio/vfio", 10, 196)
        number = self._next("vfio-dev")
        self.write(f"{path}/vfio-dev/vfio{number}", uevent="")
        if iommufd:
            node = f"vfio/devices/vfio{number}"
            self._class_device(f"{path}/vfio-dev/vfio{number}", node, MAJORS["vfio-dev"], number, 0o600)
            self._class_device("/sys/devices/virtual/misc/iommu", "iommu", 10, 59, 0o660)

    def mdev(
        self,
        parent: str,
        uuid: str,
        type_id: str,
        name: str,
        group: int,
        free: int = 6,
        iommufd: bool = False,
    ) -> None:
        path, kind = (
            f"{self.functions[parent]}/{uuid}",
            f"{self.functions[parent]}/mdev_supported_types/{type_id}",
        )
        self.write(kind, name=name, available_instances=free, device_api="vfio-pci")
        self.link(f"{path}/mdev_type", kind)
        self.link(f"/sys/bus/mdev/devices/{uuid}", path)
        self.link(f"/sys/class/mdev_bus/{parent}", self.functions[parent])
        self.vfio_device(path, group, iommufd)

    def vgpu_function(self, bdf: str, parent: str, type_id: int, group: int) -> None:
        """A virtual function that stays bound to nvidia. Type 0 is none."""
        path = self.function(bdf, "10de:26b9", "0x030200", "nvidia", physfn=parent)
        creatable = "ID    : vGPU Name" + ("" if type_id else "\n1147  : NVIDIA L40S-4Q")
        self.write(f"{path}/nvidia", current_vgpu_type=type_id, creatable_vgpu_types=creatable)
        if type_id:
            self.vfio_device(path, group)
