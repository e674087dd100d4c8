"""The policy file's keys, with their defaults."""

from __future__ import annotations

from devhook.schemas import COUNT, FLAG, TEXT, array, published, record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devhook.schemas import Json


def _one_of(default: str, *others: str) -> Json:
    return {"type": "string", "enum": [default, *others], "default": default}


def _table(**keys: Json) -> Json:
    return record(keys, closed=True)


POLICY = published(
    "devhook policy",
    _table(
        deny={**array(TEXT), "default": []},
        allow_namespaces={**array(TEXT), "default": []},
        require_lasting={**FLAG, "default": True},
        rdma=_table(
            umad=_one_of("auto", "never", "required"),
            issm=_one_of("auto", "never", "required"),
            port_down=_one_of("warn", "ignore", "refuse"),
            low_memlock=_one_of("warn", "ignore", "refuse"),
            hide_sysfs={**FLAG, "default": True},
            topology_file={**TEXT, "default": ""},
        ),
        nvidia=_table(
            mode=_one_of("auto", "inject", "verify", "off"),
            libraries={**FLAG, "default": True},
            driver_root={**TEXT, "default": "/"},
        ),
        vfio=_table(mdev={**FLAG, "default": True}, passthrough={**FLAG, "default": False}),
        expect=_table(**{family: {**COUNT, "default": 0} for family in ("mellanox", "rdma", "nvidia")}),
    ),
)
