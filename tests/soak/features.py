"""The features that a start exercises. One that is written down and has no effect does not count."""

from .model import Expectation
from .standing import VOUCHES

FEATURES = {
    "auto": lambda case, expected: any(share.uses_auto for share in expected.shares),
    "MIG": lambda case, expected: any(device.parent for device in expected.granted),
    "pod": lambda case, expected: case.pod,
    "CDI": lambda case, expected: any(share.standing == VOUCHES for share in expected.shares),
    "[defaults]": lambda case, expected: any(share.by_default for share in expected.shares),
    "enforce = false": lambda case, expected: not case.enforce,
    "shared Slurm step": lambda case, expected: case.step and any(s.selections for s in expected.shares),
}


def features_of(case):
    expected = Expectation(case, departed=False)
    return [name for name, is_used in FEATURES.items() if is_used(case, expected)]
