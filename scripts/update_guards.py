"""Makes the shipped guards look for the variables and nodes of every registered family."""

from pathlib import Path

from devhook.install.guards import for_registry

for name in ("oci-hooks.d/oci-hook", "enroot/hooks.d/99-devhook.sh"):
    guard = Path(__file__).parents[1] / name
    guard.write_text(for_registry(guard.read_text()))
