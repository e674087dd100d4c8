"""Reasons to refuse a start."""

import os
from dataclasses import dataclass, field


@dataclass
class Cause:
    why: str
    # What a refusal or a warning for this reason has in it.
    words: tuple = ()
    # What a container may lack, if it starts all the same.
    lost_devices: list = field(default_factory=list)
    lost_node: str = ""
    # Whether devhook may then know nothing of the family, and so give and hide none of it.
    blinds: bool = False
    # Whether it may take effect with no word said.
    silent: bool = False
    is_read_error: bool = False

    def is_named_in(self, text):
        return bool(text) and all(word in text for word in self.words)


def about_node(why, path):
    return Cause(why, (os.path.basename(path),), lost_node=path)
