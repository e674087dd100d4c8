"""Signs of a crash. The hook turns one into a refusal or a log line, which a test could take for a pass."""

import os
import re
import socket
import threading

_CRASH = re.compile(r"Traceback \(most recent|unexpected error: ")


def crashes(text):
    return [line for line in text.splitlines() if _CRASH.search(line)]


class Syslog:
    """A stand-in for a host's logger. It hears of crashes that no runtime shows."""

    def __init__(self, path):
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(str(path))
        os.chmod(path, 0o666)
        self._socket.setblocking(False)
        self._lines, self._lock, self._closing = [], threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

    def _listen(self):
        # The kernel queues only a few datagrams.
        while not self._closing.wait(0.02):
            self._read()

    def _read(self):
        with self._lock:
            while True:
                try:
                    self._lines.append(self._socket.recv(1 << 16).decode(errors="replace"))
                except BlockingIOError:
                    return

    def take(self):
        """All that has been logged since the last call."""
        self._read()
        with self._lock:
            lines, self._lines = self._lines, []
        return "\n".join(lines)

    def close(self):
        self._closing.set()
        self._thread.join()
        self._socket.close()
