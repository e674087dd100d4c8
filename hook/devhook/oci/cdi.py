"""What the hook in one of devhook's CDI devices is to check."""

from devhook.errors import BadInput
from devhook.families import FAMILIES


def cdi_variables(device: str) -> dict[str, str]:
    """The request that CLASS=NAME stands for."""
    classes = {family.name: family.cdi_variable for family in FAMILIES if family.cdi_variable}
    kind, _, name = device.partition("=")
    if kind not in classes or not name:
        raise BadInput(f"--cdi {device}: expected {' or '.join(f'{each}=NAME' for each in classes)}")
    return {classes[kind]: name}
