"""All that the soak knows of each device family, from the docs. A new family is a class here, in FAMILIES.

A family adds random devices to a host, and says which of them a variable counts and what makes each whole.
"""

from .causes import Cause
from .devices import Device, Needs, Place, Port, nodes_of, random_place

PCI_LISTING = "/sys/bus/pci/devices"
CAPABILITY_NODES = "/dev/nvidia-caps/"
MDEV_UUID = "8d1a4c7{:x}-52e9-4b6f-a3d8-1c7e90f2b645"


def is_only_read(node):
    return node.startswith(CAPABILITY_NODES)


class Family:
    # Each variable, with its key under [expect]. One with no key takes neither `all` nor indices.
    variables = ()
    # Shell patterns for its nodes.
    node_patterns = ()
    shared_nodes = ()
    shared_files = ()
    listings = ()
    # Where a request hides the devices that it does not get in sysfs.
    class_directory = None
    # The id and class of a function that should have this family's driver.
    driverless_id = None
    # If a pod was given nodes that start like each of these, its variable is taken to be another tool's.
    marks = ()
    # A pod that sets no variable is judged only if it has this node.
    sign = None
    # Whether a pod's nodes may get another owner after its start.
    owner_may_change = False
    # Whether a device whose files cannot be read leaves the indices after it in doubt.
    counts_by_reading = False
    # Whether its indices pass over the devices that the job's cgroup denies.
    counts_within_job = False
    # Its name in gres.conf.
    resource = None
    has_cdi_kind = True
    # Whether devhook gives its devices to a pod that may take some.
    given_in_pods = True
    # `auto` gives the adapters that are near the GPUs.
    is_gpu = takes_auto = False

    def counted(self, variable, devices):
        """In the order of the variable's indices."""
        return sorted(devices, key=lambda device: device.bdf)

    def found(self, variable, devices):
        """How many there are, for [expect]."""
        return len(self.counted(variable, devices))

    def hides(self, device):
        """The nodes that a request takes from a /dev that is the host's, unless it gets the device."""
        return (*device.nodes, *self.shared_nodes) if self.class_directory else ()

    def random_settings(self, rng):
        """Its table in the policy file."""
        return {}

    def random_variables(self, rng):
        return {}


class Rdma(Family):
    name = "rdma"
    variables = (("MELLANOX_VISIBLE_DEVICES", "mellanox"), ("RDMA_VISIBLE_DEVICES", "rdma"))
    node_patterns = ("/dev/infiniband/*",)
    shared_nodes = ("/dev/infiniband/rdma_cm",)
    shared_files = ("/sys/devices/virtual/misc/rdma_cm/dev",)
    class_directory = "/sys/class/infiniband"
    listings = (class_directory, "/sys/class/infiniband_verbs", "/sys/class/infiniband_mad", PCI_LISTING)
    driverless_id = ("15b3:101b", "0x020700")
    resource, takes_auto = "nic", True

    def add_devices(self, rng, host, free_bdfs):
        kinds = rng.choices(("mlx5", "mlx4", "roce", "efa", "rxe"), (8, 3, 3, 2, 1), k=rng.randint(0, 6))
        devices = [self.add(rng, host, kind, free_bdfs.pop(), number) for number, kind in enumerate(kinds)]
        if functions := [device.bdf for device in devices if device.kind == "mlx5" and rng.random() < 0.2]:
            # A virtual function with no driver is normal, and so is no device of the model's.
            host.function(functions[0][:-1] + "2", "15b3:101c", "0x020700", "", physfn=functions[0])
        return devices

    def add(self, rng, host, kind, bdf, number):
        earlier = set(host.files)
        name, ports = f"{kind}_{number}", rng.choice((1, 1, 2))
        place = random_place(rng)
        if kind == "rxe":
            bdf, place = "", Place()
            host.rdma_device("/sys/devices/virtual", name, link_layer="Ethernet", management=("umad",))
        elif kind == "efa":
            function = host.function(bdf, "1d0f:efa0", "0x020000", "efa", **vars(place))
            host.rdma_device(function, name, link_layer="Unknown", management=())
        elif kind == "roce":
            name = host.mellanox(bdf, ports, "Ethernet", management=("umad",), **vars(place))
        else:
            name = host.mellanox(bdf, ports, driver=f"{kind}_core", **vars(place))
        device = Device(self, kind, name, bdf, host.functions.get(bdf, ""), place=place)
        gbps = rng.choice((100, 200, 200))
        for path in sorted(set(host.files) - earlier):
            directory, _, file = path.rpartition("/")
            parent, _, entry = directory.rpartition("/")
            if file == "dev" and entry != "rdma_cm":
                device.nodes.append(f"/dev/infiniband/{entry}")
                device.entries[directory] = device.nodes[-1]
            elif file == "node_guid":
                device.entries[directory] = None
                device.listings.append(f"{directory}/ports")
            elif file == "link_layer":
                port = Port(host.files[path].strip(), rng.random() < 0.85, gbps)
                host.write(directory, state="4: ACTIVE" if port.active else "1: DOWN", rate=f"{gbps} Gb/sec")
                device.ports.append(port)
            elif file == "operstate":
                device.aliases[entry] = parent
                device.listings.append(parent)
            if file in ("dev", "ibdev", "port", "state", "link_layer") and entry != "rdma_cm":
                device.files.append(path)
        device.nodes.sort(key=lambda node: "uverbs" not in node)
        return device

    def counted(self, variable, devices):
        if variable == "RDMA_VISIBLE_DEVICES":
            return sorted(devices, key=lambda device: (not device.bdf, device.bdf, device.name))
        mellanox = [device for device in devices if device.kind not in ("efa", "rxe")]
        return sorted(mellanox, key=lambda device: (device.kind != "mlx4", device.bdf))

    def random_settings(self, rng):
        levels = ("auto", "never", "required")
        return {role: rng.choices(levels, (3, 3, 1))[0] for role in ("umad", "issm") if rng.random() < 0.3}

    def variables_preferring(self, devices):
        return {"NCCL_IB_HCA": "=" + ",".join(device.name for device in devices)}

    def needs(self, devices, case):
        needs = Needs()
        for device in devices:
            (needs.optional if device.kind == "efa" else needs.required).update(self.shared_nodes)
            needs.required.update(node for node in device.nodes if "uverbs" in node)
            for role in ("umad", "issm"):
                level = case.policy[self.name].get(role, "auto")
                nodes = [node for node in device.nodes if role in node]
                if level == "required" and not nodes:
                    why = f"policy requires {role}, and the kernel has none for {device}"
                    needs.doubts.append(Cause(why, lost_devices=[device]))
                if level == "never":
                    needs.barred.update(nodes)
                    continue
                for node in nodes:
                    (needs.required if level == "required" or case.can_open(node) else needs.closed).add(node)
        return needs


class Nvidia(Family):
    name = "nvidia"
    variables = (("NVIDIA_VISIBLE_DEVICES", "nvidia"),)
    node_patterns = ("/dev/nvidia*", f"{CAPABILITY_NODES}*", "/dev/dri/*")
    shared_nodes = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
    shared_files = ("/sys/module/nvidia/version",)
    listings = ("/proc/driver/nvidia/gpus", PCI_LISTING)
    driverless_id = ("10de:1eb8", "0x030200")
    resource, is_gpu, counts_within_job = "gpu", True, True
    has_cdi_kind = given_in_pods = False

    def add_devices(self, rng, host, free_bdfs):
        count = rng.choice((0, 1, 2, 3, 4))
        if count:
            host.nvidia_driver()
        # A GPU's minor need not follow its place on the bus.
        gpus = [self.add(host, free_bdfs.pop(), minor, random_place(rng)) for minor in range(count)]
        for minor in rng.sample(range(count), rng.randint(1, count)) if count and rng.random() < 0.35 else ():
            for gi in sorted(rng.sample(range(1, 7), rng.randint(1, 3))):
                self.add_instance(host, gpus[minor], minor, gi)
        # NVML counts in PCI order.
        host.nvml.sort(key=lambda gpu: gpu["bdf"])
        return gpus

    def add_instance(self, host, gpu, minor, gi):
        nodes, files = set(host.nodes), set(host.files)
        instance = Device(self, "mig", host.mig(minor, gi), place=gpu.place, parent=gpu)
        instance.nodes = [*sorted(host.nodes.keys() - nodes), *gpu.nodes]
        instance.aliases = {f"MIG-{gpu.name}/{gi}/0": gpu.files[0]}
        gpu.files += sorted(host.files.keys() - files)
        gpu.instances.append(instance)

    def add(self, host, bdf, minor, place):
        uuid, directory = host.gpu(bdf, minor=minor, **vars(place)), f"/proc/driver/nvidia/gpus/{bdf}"
        information = f"{directory}/information"
        device = Device(self, "gpu", uuid, bdf, host.functions[bdf], [f"/dev/nvidia{minor}"], place=place)
        device.aliases, device.files = {uuid: information}, [information]
        device.entries = {directory: None, f"{device.function}/drm": None}
        return device

    def random_settings(self, rng):
        return {"libraries": False} if rng.random() < 0.3 else {}

    def random_variables(self, rng):
        capabilities = rng.choice(("utility", "compute,utility", None))
        return {"NVIDIA_DRIVER_CAPABILITIES": capabilities} if capabilities else {}

    def needs(self, devices, case):
        default = "utility" if case.route == "enroot" else "compute,utility"
        compute = "compute" in case.env.get("NVIDIA_DRIVER_CAPABILITIES", default)
        control = set(self.shared_nodes if compute else self.shared_nodes[:1])
        if not case.host.of(self):
            return Needs()
        if not devices and not any(s.family is self and s.none for s in case.selections):
            # The control nodes are promised only where the container's own variable says `none`.
            return Needs(optional=control)
        return Needs(control | nodes_of(devices))


class Vfio(Family):
    name = "vfio"
    variables = (("VFIO_VISIBLE_DEVICES", None),)
    node_patterns = ("/dev/vfio/*",)
    shared_nodes = ("/dev/vfio/vfio",)
    shared_files = ("/sys/devices/virtual/misc/vfio/dev",)
    listings = ("/sys/bus/mdev/devices", PCI_LISTING)
    owner_may_change = True

    def add_devices(self, rng, host, free_bdfs):
        devices = []
        for _ in range(rng.choice((0, 1, 1, 2))):
            parent = free_bdfs.pop()
            function = host.function(parent, "8086:3e92", "0x030000", "i915")
            for _ in range(rng.randint(1, 2)):
                uuid, group = MDEV_UUID.format(len(devices)), 70 + len(devices)
                host.mdev(parent, uuid, "i915-GVTg_V5_4", "GVTg_V5_4", group)
                node, entry = f"/dev/vfio/{group}", f"/sys/devices/virtual/vfio/{group}"
                device = Device(self, "mdev", uuid, parent, nodes=[node], files=[f"{entry}/dev"])
                device.entries = {f"{function}/{uuid}": None, entry: node}
                device.listings = [f"/sys/kernel/iommu_groups/{group}/devices"]
                devices.append(device)
        return devices

    def needs(self, devices, case):
        return Needs({node for device in devices for node in (*device.nodes, *self.shared_nodes)})


class Amd(Family):
    name = "amd"
    variables = (("AMD_VISIBLE_DEVICES", "amd"),)
    node_patterns = ("/dev/kfd",)  # NVIDIA's patterns have /dev/dri.
    shared_nodes = ("/dev/kfd",)
    shared_files = ("/sys/devices/virtual/kfd/kfd/dev",)
    topology = "/sys/devices/virtual/kfd/kfd/topology/nodes"
    listings = (topology, "/sys/bus/pci/drivers/amdgpu", "/sys/class/drm", PCI_LISTING)
    driverless_id = ("1002:74a1", "0x120000")
    marks, sign = ("/dev/kfd", "/dev/dri"), "/dev/kfd"
    counts_by_reading = is_gpu = True
    given_in_pods = False

    def add_devices(self, rng, host, free_bdfs):
        shapes = rng.choices(((1, 1), (1, 3), (2, 4)), (3, 1, 1), k=rng.choice((0, 0, 1, 2, 3)))
        return [gpu for shape in shapes for gpu in self.add(host, free_bdfs.pop(), random_place(rng), *shape)]

    def add(self, host, bdf, place, partitions, slots):
        for name in host.amd_gpu(bdf, partitions, slots, **vars(place)):
            entry = next(path for path in host.files if path.endswith(f"/{name}/dev")).removesuffix("/dev")
            drm, line = entry.rpartition("/")[0], f"drm_render_minor {name.removeprefix('renderD')}\n"
            properties = next(path for path, text in host.files.items() if line in text)
            serial = host.files[f"{host.functions[bdf]}/unique_id"].strip()
            # Partitions share their function, so a fault in that would not be one device's.
            function = host.functions[bdf] if partitions == 1 else ""
            device = Device(self, "amd", name, bdf, function, [f"/dev/dri/{name}"], place=place)
            cards = (path for path in host.files if path.startswith(f"{drm}/card") and path.endswith("/dev"))
            device.extras = [f"/dev/dri/{path.split('/')[-2]}" for path in cards]
            device.aliases = dict.fromkeys((f"0x{serial}", serial.upper(), f"GPU-{serial}"), properties)
            device.entries = {entry: device.nodes[0], properties.rpartition("/")[0]: None}
            device.files, device.listings = [f"{entry}/dev", properties], [drm]
            yield device

    def found(self, variable, devices):
        return len({device.bdf for device in devices})

    def hides(self, device):
        return (*device.nodes, *device.extras)

    def random_settings(self, rng):
        return {"card_nodes": False} if rng.random() < 0.3 else {}

    def needs(self, devices, case):
        needs = Needs({node for device in devices for node in (*device.nodes, *self.shared_nodes)})
        if case.policy[self.name].get("card_nodes", True):
            needs.required.update(card for device in devices for card in device.extras if case.can_open(card))
        return needs


class Cxi(Family):
    name = "cxi"
    variables = (("CXI_VISIBLE_DEVICES", "cxi"),)
    node_patterns = ("/dev/cxi*",)
    listings = ("/sys/class/cxi", "/sys/class/cxi_user", PCI_LISTING)
    driverless_id = ("17db:0501", "0x020000")
    marks, takes_auto = ("/dev/cxi",), True

    def add_devices(self, rng, host, free_bdfs):
        return [self.add(rng, host, free_bdfs.pop()) for _ in range(rng.choice((0, 0, 1, 2, 4)))]

    def add(self, rng, host, bdf):
        place, port = random_place(rng), Port("Slingshot", rng.random() < 0.85, 200)
        name, function = host.cassini(bdf, **vars(place)), host.functions[bdf]
        host.write(f"{function}/properties", link=int(port.active))
        device = Device(self, "cxi", name, bdf, function, [f"/dev/{name}"], place=place, ports=[port])
        device.aliases, device.listings = {name.replace("cxi", "hsn"): f"{function}/net"}, [f"{function}/net"]
        device.entries = {f"{function}/cxi_user/{name}": device.nodes[0], f"{function}/cxi": None}
        device.files = [f"{function}/cxi_user/{name}/dev", f"{function}/properties/link"]
        return device

    def counted(self, variable, devices):
        return sorted(devices, key=lambda device: device.name)

    def variables_preferring(self, devices):
        return {"FI_CXI_DEVICE_NAME": ",".join(device.name for device in devices)}

    def needs(self, devices, case):
        return Needs(nodes_of(devices))


RDMA, NVIDIA = Rdma(), Nvidia()
FAMILIES = (RDMA, NVIDIA, Vfio(), Amd(), Cxi())
