"""Random Slurm steps whose tasks share a container, and what Slurm tells a hook of them."""

from dataclasses import dataclass

from .devices import with_instances
from .families import NVIDIA, RDMA

JOB, NODE = "26", "gpu01"


@dataclass
class Step:
    # The host's GPUs and adapters that are a GRES, by its name and in the order of Slurm's ids.
    resources: dict
    # What each task's cgroup allows of those. The hook runs in the first.
    tasks: list
    # Whether gres.conf gives the adapters cores, so that each task has its own.
    binds_adapters: bool
    # Slurm may list only the first task's GPUs.
    lists_every_gpu: bool
    controller_answers: bool

    def __str__(self):
        flags = ("binds_adapters", "lists_every_gpu", "controller_answers")
        return f"tasks {self.tasks} of {list(self.resources)}, {[f for f in flags if getattr(self, f)]}"

    def allocated(self, resource):
        return [device for device in self.resources[resource] if any(device in task for task in self.tasks)]

    def is_known(self, resource):
        """Whether devhook can learn what the other tasks have."""
        if resource == "nic":
            return self.controller_answers or not self.binds_adapters
        gpus = self.resources[resource]
        is_told = self.lists_every_gpu or self.controller_answers or self.allocated(resource) == gpus
        return is_told and not any(gpu.instances for gpu in gpus)

    def binds(self, family):
        """Whether the container has adapters of this family that Slurm chose for each task."""
        return family.resource == "nic" and self.binds_adapters and self.is_known("nic")

    def outside(self):
        """The devices that the container is not planned for."""
        return [
            device
            for resource, devices in self.resources.items()
            for device in devices
            if device not in (self.allocated(resource) if self.is_known(resource) else self.tasks[0])
        ]

    def denied_nodes(self, task):
        others = [device for devices in self.resources.values() for device in devices if device not in task]
        return {node for device in with_instances(others) for node in device.telling_nodes}

    def ids(self, resource, devices):
        return ",".join(str(n) for n, device in enumerate(self.resources[resource]) if device in devices)

    def variables(self):
        gpus, tasks = self.allocated("gpu"), str(len(self.tasks))
        nics = {"SLURM_STEP_NICS": self.ids("nic", self.tasks[0])} if "nic" in self.resources else {}
        return nics | {
            "SLURM_JOB_ID": JOB,
            "SLURM_STEP_ID": "0",
            "SLURMD_NODENAME": NODE,
            "SLURM_NTASKS": tasks,
            "SLURM_STEP_NUM_TASKS": tasks,
            "SLURM_GPUS_PER_TASK": str(len(gpus) // len(self.tasks)),
            # Slurm counts a divided GPU's instances.
            "SLURM_GPUS_ON_NODE": str(sum(len(gpu.instances) or 1 for gpu in gpus)),
            "SLURM_STEP_GPUS": self.ids("gpu", gpus if self.lists_every_gpu else self.tasks[0]),
        }

    def gres_conf(self):
        cores = {"gpu": "", "nic": " Cores=0" * self.binds_adapters}
        return "".join(
            f"Name={resource} File={device.nodes[0]}{cores[resource]}\n"
            for resource, devices in self.resources.items()
            for device in devices
        )

    def shown_job(self):
        """What `scontrol -d show job` prints."""
        held = {resource: self.allocated(resource) for resource in self.resources}
        gres = ",".join(f"{name}:{len(own)}(IDX:{self.ids(name, own)})" for name, own in held.items())
        return f"JobId={JOB} JobName=soak\n     Nodes={NODE} CPU_IDs=0-1 Mem=0 GRES={gres}\n"


def random_step(rng, host):
    """None if the host has too few GPUs for two tasks."""
    gpus, adapters = (sorted(host.of(family), key=lambda d: d.nodes[0]) for family in (NVIDIA, RDMA))
    if len(gpus) < 2:
        return None
    count = rng.randint(2, min(3, len(gpus)))
    allocated = rng.sample(gpus, count * rng.randint(1, len(gpus) // count))
    resources, tasks = {"gpu": gpus}, [allocated[task::count] for task in range(count)]
    binds_adapters = False
    if adapters and rng.random() < 0.7:
        resources["nic"], allocated = adapters, rng.sample(adapters, rng.randint(1, len(adapters)))
        binds_adapters = len(allocated) >= count and rng.random() < 0.6
        for number, task in enumerate(tasks):
            task += allocated[number::count] if binds_adapters else allocated
    return Step(resources, tasks, binds_adapters, rng.random() < 0.5, rng.random() < 0.75)
