"""The kernel's log, which only root may read."""

import os
import re
import time
from collections import deque
from contextlib import suppress

# The kernel's stamp in microseconds, the time since boot in seconds, and the match.
Line = tuple[int, float, re.Match[str]]
_KEPT = 256
# A process that writes to the log cannot give its line the kernel's facility, which is 0.
_ENTRY = re.compile(r"(?m)^[0-7],\d+,(\d{1,18})[^;\n]*;(.*)")


class KernelLog:
    """The kernel's own lines that start with a pattern."""

    def __init__(self, pattern: str) -> None:
        self._pattern, self.lines = re.compile(pattern), deque[Line](maxlen=_KEPT)
        self.fd: int | None = None
        # A real log never ends, and so can be waited on.
        self.has_ended = False
        with suppress(OSError):
            self.fd = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
        self._read(None)

    def read_new(self) -> bool:
        """Says whether there were any. They count from now, since the log's clock drifts."""
        return self._read(time.clock_gettime(time.CLOCK_BOOTTIME))

    def _read(self, now: float | None) -> bool:
        chunks = []
        while self.fd is not None:
            try:
                chunks.append(os.read(self.fd, 8192))
            except BrokenPipeError:
                continue  # The kernel has overwritten lines that were not yet read.
            except OSError:
                break
            if not chunks[-1]:
                self.has_ended = True
                break
        records = _ENTRY.findall(b"".join(chunks).decode(errors="replace"))
        matches = [(int(stamp), match) for stamp, text in records if (match := self._pattern.match(text))]
        self.lines += [(stamp, stamp / 1e6 if now is None else now, match) for stamp, match in matches]
        return bool(matches)

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
