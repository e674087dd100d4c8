"""A running container, and the devices that it holds."""

from typing import NamedTuple


class Holder(NamedTuple):
    id: str
    uid: int
    pid: int
    mount_namespace: int
    cgroup: str
    own_cgroup: bool
    labels: dict[str, str]
    # Kind, name and BDF.
    devices: tuple[tuple[str, str, str], ...] = ()

    def __hash__(self) -> int:
        return hash((self.uid, self.pid))

    def metric_labels(self) -> dict[str, str]:
        """Named as dcgm-exporter names them."""
        labels = {name: self.labels.get(name, "") for name in ("namespace", "pod", "container")}
        return {
            **labels,
            "hpc_job": self.labels.get("slurm_job", ""),
            "container_id": self.id,
            "uid": str(self.uid),
        }
