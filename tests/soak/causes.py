"""Reasons to refuse a start."""

import os
import re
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
    # The PCI address by which a read error is named, where one warning stands for several.
    subject: str | None = None

    def is_named_in(self, text):
        folded = re.findall(r"the like holds for (.*); try: .*\[unreadable\]", text)
        if self.subject and any(self.subject in subjects for subjects in folded):
            return True
        return bool(text) and all(word in text for word in self.words)


def about_node(why, path):
    return Cause(why, (os.path.basename(path),), lost_node=path)
