"""Metrics as text, as JSON and over HTTP."""

import signal
import socket
import sys
from contextlib import suppress
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

from prometheus_client import CollectorRegistry, generate_latest, make_wsgi_app
from prometheus_client.registry import Collector

from devhook.errors import BadInput


def _registry(collector: Collector) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(collector)
    return registry


def as_text(collector: Collector) -> str:
    return generate_latest(_registry(collector)).decode()


def as_json(collector: Collector) -> object:
    samples = (sample for family in collector.collect() for sample in family.samples)
    return {"metrics": [{"name": s.name, "labels": s.labels, "value": s.value} for s in samples]}


class _Handler(WSGIRequestHandler):
    # Requests are served in turn, so a slow client must not hold up the next.
    timeout = 3

    def handle(self) -> None:
        def stop_reading(*_: object) -> None:
            with suppress(OSError):
                self.connection.shutdown(socket.SHUT_RD)

        signal.signal(signal.SIGALRM, stop_reading)
        signal.alarm(int(self.timeout))
        try:
            with suppress(OSError):
                super().handle()
        finally:
            signal.alarm(0)

    def log_message(self, format: str, *args: object) -> None:
        """A line for each scrape would only fill the journal."""


def serve(collector: Collector, address: str) -> None:
    host, _, port = address.rpartition(":")
    host = host.strip("[]") or "127.0.0.1"
    if not (port.isdecimal() and len(port) < 6 and int(port) < 1 << 16):
        raise BadInput(f"--listen {address}: expected PORT or HOST:PORT")

    # One thread, because NVML is asked in a forked child.
    class Server(WSGIServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = make_server(host, int(port), make_wsgi_app(_registry(collector)), Server, _Handler)
    except OSError as error:
        raise BadInput(f"--listen {address}: {error.strerror}") from None
    print(f"devhook: serving metrics on {host} port {server.server_port}", file=sys.stderr, flush=True)
    server.serve_forever()
