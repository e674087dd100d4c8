"""Whether an image has the library through which libfabric finds a NIC."""

import os

from devhook.errors import shorten
from devhook.families.cxi import CXI_LIBRARY
from devhook.linux.image import Image, TooMuchWork
from devhook.model.grant import Edits, Observation

_LIBRARY = "libcxi.so.1"


def find_libcxi(image: Image | None, seen: Observation) -> Edits:
    terms = seen.terms
    # A site's own hook brings the host's libfabric and libcxi, and may come after this one.
    is_final = terms.spec.image_is_complete and not (terms.caller.later_hooks and terms.holding)
    if not (image and is_final and (lack := _lack(image))):
        return Edits()
    remedy = "add libcxi and a libfabric that was built with it to the image, or mount the host's"
    return Edits(
        findings=(seen.held[0].finding(CXI_LIBRARY, f"{lack}, so libfabric will not find it", remedy, lack),)
    )


def _lack(image: Image) -> str:
    try:
        if any(image.libraries(_LIBRARY)):
            return ""
    except TooMuchWork:
        return "the image takes too much work to inspect"
    for path, number in image.unreadable.items():
        return f"the image's {shorten(ascii(path)[1:-1])} could not be read ({os.strerror(number)})"
    for path, damage in image.damage.items():
        return f"the image has no usable {_LIBRARY} ({shorten(ascii(path)[1:-1])} {damage})"
    return f"the image has no {_LIBRARY}"
