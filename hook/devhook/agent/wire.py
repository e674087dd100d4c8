"""NRI's socket, which carries two ttrpc connections: the runtime's calls to us, and ours to it."""

import errno
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from devhook.agent.messages import TTRPC

_TO_PLUGIN, _TO_RUNTIME = 1, 2
_REQUEST, _RESPONSE = 1, 2
# A frame's connection and length, and a ttrpc message's length, stream, type and flags.
_FRAME, _HEADER = struct.Struct(">II"), struct.Struct(">IIBB")
# Twice what ttrpc lets a message have.
_MAX_LENGTH = 8 << 20


class Call(NamedTuple):
    stream: int
    method: str
    payload: bytes


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection

    @property
    def runtime_pid(self) -> int:
        """0 if the runtime is outside our pid namespace."""
        credentials = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return int(struct.unpack("iII", credentials)[0])

    def register(self, registration: Any) -> None:
        request = TTRPC.Request(
            service="nri.pkg.api.v1alpha1.Runtime",
            method="RegisterPlugin",
            payload=registration.SerializeToString(),
        )
        self._send(_TO_RUNTIME, 1, _REQUEST, request)

    def answer(self, call: Call, payload: bytes) -> None:
        self._send(_TO_PLUGIN, call.stream, _RESPONSE, TTRPC.Response(status={}, payload=payload))

    def calls(self) -> Iterator[Call]:
        """Ends when either side hangs up."""
        for connection, stream, body in self._messages():
            if connection == _TO_PLUGIN:
                request = TTRPC.Request.FromString(body)
                yield Call(stream, request.method, request.payload)
            elif (status := TTRPC.Response.FromString(body).status).code:
                raise OSError(errno.ECONNREFUSED, f"the runtime turned the plugin down: {status.message}")

    def hang_up(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _send(self, connection: int, stream: int, kind: int, message: Any) -> None:
        body = message.SerializeToString()
        data = _HEADER.pack(len(body), stream, kind, 0) + body
        self._socket.sendall(_FRAME.pack(connection, len(data)) + data)

    def _messages(self) -> Iterator[tuple[int, int, bytes]]:
        """A message can span frames, with the other connection's in between."""
        pending = {_TO_PLUGIN: bytearray(), _TO_RUNTIME: bytearray()}
        with self._socket.makefile("rb") as incoming:
            while len(frame := incoming.read(_FRAME.size)) == _FRAME.size:
                connection, length = _FRAME.unpack(frame)
                if connection not in pending or len(pending[connection]) + length > _MAX_LENGTH:
                    raise OSError(errno.EPROTO, "what it sends is not NRI")
                data = pending[connection]
                data += incoming.read(length)
                while len(data) >= _HEADER.size:
                    size, stream, _, _ = _HEADER.unpack_from(data)
                    if len(data) < (end := _HEADER.size + size):
                        break
                    yield connection, stream, bytes(data[_HEADER.size : end])
                    del data[:end]
