"""The request that most tests make of the six-adapter host, and what it must give."""

from .oci import PROBE, RUNTIMES

FIFTH = {"MELLANOX_VISIBLE_DEVICES": "0000:82:00.0"}
FIFTH_NODES = {"uverbs4", "umad4", "issm4", "rdma_cm"}
FIFTH_ENTRIES = {"mlx5_4", "uverbs4", "umad4", "issm4"}
NEIGHBOURS = PROBE + 'for m in 195 197 3 69; do mknod /dev/m$m c 231 $m; echo "other $(try /dev/m$m)"; done'
# crun needs more than a hybrid machine's v2 hierarchy offers, and so runs on v2 in tests/kernel.
SET_UPS = [*((runtime, None) for runtime in RUNTIMES), ("runc", 2), ("current-runc", 2)]
# For a test that counts warnings: a busybox image has no libibverbs, and few machines lift the memlock limit.
QUIET_POLICY = '[checks]\nmemlock = "ignore"\nverbs-provider = "ignore"\n'
