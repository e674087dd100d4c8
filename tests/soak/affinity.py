"""Which adapters `auto` means, by the steps in docs/requests.md."""

import itertools
from dataclasses import replace


def possible_choices(pool, gpus, preferred, shaken):
    """Each set that it may come to. A fault may make a `shaken` adapter look sound, down or broken."""
    looks = [
        (device.ports, [replace(port, active=False) for port in device.ports], [])
        if device in shaken
        else (device.ports,)
        for device in pool
    ]
    for seen in itertools.product(*looks):
        ports = dict(zip(pool, seen, strict=True))
        # The docs do not say whether a job's own list rules out an adapter that is too broken to have a name.
        for also in ([], [device for device in pool if preferred and not ports[device]]):
            meant = narrowed(pool, [device for device in pool if device in (*preferred, *also)])
            for link_layer in main_link_layers([port for device in meant for port in ports[device]]):
                yield choice(meant, gpus, link_layer, ports)


def narrowed(devices, kept):
    """A step that would leave none is skipped."""
    return kept or devices


def main_link_layers(ports):
    """The docs settle only a tie that InfiniBand is in."""
    bandwidth = {port.link_layer: 0 for port in ports} | {"InfiniBand": 0}
    for port in ports:
        bandwidth[port.link_layer] += port.gbps * port.active
    best = [layer for layer, gbps in bandwidth.items() if gbps == max(bandwidth.values())]
    return ["InfiniBand"] if "InfiniBand" in best else best


def choice(devices, gpus, link_layer, ports):
    """A broken adapter has no ports to be passed over for, so the nearest is chosen, and refuses."""

    def speed(device):
        return max((port.gbps for port in ports[device] if port.active), default=0)

    devices = narrowed(devices, [d for d in devices if all(p.link_layer == link_layer for p in ports[d])])
    if any(map(speed, devices)):
        devices = [device for device in devices if speed(device) or not ports[device]]
    chosen = set()
    for gpu in gpus:
        best = max(nearness(gpu, device) for device in devices)
        near = [device for device in devices if nearness(gpu, device) == best]
        fast = [device for device in near if speed(device) == max(map(speed, near)) or not ports[device]]
        chosen.update(narrowed(fast, [device for device in fast if device.bdf]))
    return chosen


def nearness(gpu, adapter):
    shared = set(gpu.place.bridges) & set(adapter.place.bridges)
    return len(shared), gpu.place.numa == adapter.place.numa
