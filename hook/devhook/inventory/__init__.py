"""What the host has. Each family is imported and scanned only when a request needs it."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devhook.host import Host
    from devhook.inventory.driver import Driver
    from devhook.inventory.model import Device
    from devhook.inventory.nvidia import Gpu
    from devhook.inventory.rdma import Adapter, Port
    from devhook.inventory.toolkit import Limits
    from devhook.inventory.vfio import VfioDevice
    from devhook.schemas import Json


class Inventory:
    def __init__(
        self, host: Host, driver_root: str = "/", rdma_view: dict[str, list[Port]] | None = None
    ) -> None:
        self.host = host
        self._driver_root = driver_root
        self._rdma_view = rdma_view
        self._adapters: list[Adapter] | None = None
        self._gpus: list[Gpu] | None = None
        self._vfio: list[VfioDevice] | None = None
        self._driver: Driver | None = None
        self._limits: Limits | None = None
        self._everything: list[Device] | None = None
        self._nvml_error: str | None = None

    def adapters(self) -> list[Adapter]:
        if self._adapters is None:
            from devhook.inventory.rdma import scan

            self._adapters = scan(self.host, self._rdma_view)
        return self._adapters

    def gpus(self) -> list[Gpu]:
        if self._gpus is None:
            from devhook.inventory.nvidia import scan

            self._gpus = scan(self.host)
        return self._gpus

    def vfio(self) -> list[VfioDevice]:
        if self._vfio is None:
            from devhook.inventory.vfio import scan

            self._vfio = scan(self.host)
        return self._vfio

    def driver(self) -> Driver:
        if self._driver is None:
            from devhook.inventory.driver import Driver

            self._driver = Driver(self.host, self._driver_root)
        return self._driver

    def toolkit_limits(self) -> Limits:
        if self._limits is None:
            from devhook.inventory.toolkit import read_limits

            self._limits = read_limits(self.host)
        return self._limits

    def nvml_library(self) -> str:
        library = self.driver().library("libnvidia-ml")
        return library.source if library else ""

    def identify_gpus(self, answer: Json | None = None) -> str:
        """Complete the GPUs from NVML, or from its answer, once. Returns why that failed, or ""."""
        if self._nvml_error is None:
            from devhook.inventory.nvidia import identify

            answer = answer or self.host.ask_nvml(self.nvml_library())
            self._nvml_error = answer.get("error", "")
            if not self._nvml_error:
                identify(self.gpus(), answer["gpus"])
            elif self.nvml_library():
                for gpu in self.gpus():
                    if not gpu.uuid:
                        gpu.mark_dead(f"the driver has not initialised it, and {self._nvml_error}")
        return self._nvml_error

    def everything(self) -> list[Device]:
        """Every device, the broken and the taken included."""
        if self._everything is None:
            self._everything = self._scan_everything()
        return self._everything

    def _scan_everything(self) -> list[Device]:
        from devhook.inventory import nvidia, rdma

        adapters, gpus, vfio = self.adapters(), self.gpus(), self.vfio()
        if any(gpu.migs or not gpu.uuid for gpu in gpus):
            self.identify_gpus()
        passed_through = {device.bdf for device in vfio if device.kind == "vfio"}
        devices = [*adapters, *rdma.idle_functions(self.host, adapters, mellanox_only=False)]
        devices += [device for gpu in gpus for device in (gpu, *gpu.migs)] + nvidia.idle_functions(
            self.host, gpus
        )
        return [device for device in devices if device.bdf not in passed_through] + [*vfio]
