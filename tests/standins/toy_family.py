"""An imaginary family, which docs/adding-a-family.md walks through. Importing it registers it."""

from devhook.errors import NODE
from devhook.families import register
from devhook.families.interface import Setting
from devhook.families.sysfs_class import attributes_of, class_family
from devhook.model.checks import Check

TOO_HOT = Check("toy-too-hot", NODE)


def too_hot(seen):
    for toy in seen.held:
        celsius = int(attributes_of(seen, toy)["celsius"] or 0)
        if celsius > seen.terms.settings["max_celsius"]:
            yield toy.finding(TOO_HOT, f"it is at {celsius} degrees", "check its fan")


register(
    class_family(
        "toy",
        "TOY_DEVICES",
        shared=("/dev/toyctl",),
        card=("0x1234", "0x1200"),
        attributes=("celsius",),
        settings={"max_celsius": Setting(80)},
        checks={TOO_HOT: too_hot},
    )
)
