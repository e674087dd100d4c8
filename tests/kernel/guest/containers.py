"""Containers in the guest, where sysfs is real and systemd owns the cgroups."""

from tests.support.oci import Bundle, nodes


def container(machine, runtime="runc", **env):
    bundle = Bundle(machine, runtime, **env)
    bundle.mounts[-1] = {"destination": "/sys", "type": "sysfs", "source": "sysfs", "options": ["ro"]}
    bundle.runtime.append("--systemd-cgroup")
    bundle.linux["cgroupsPath"] = f"system.slice:test:{bundle.name}"
    return bundle


def with_host_programs(bundle):
    for path in ("/usr", "/lib", "/lib64", "/etc"):
        bundle.bind(path)
    bundle.process["env"][0] += ":/usr/sbin"
    return bundle


def names(hca):
    return {node.name for node in (hca.uverbs, *hca.umads, *hca.issms)}


def opened(done):
    return {name for name, result in nodes(done).items() if result == "opens"}
