"""Metrics as text, as JSON and over HTTP."""

import socket
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, generate_latest, make_wsgi_app
from prometheus_client.core import Metric
from prometheus_client.exposition import ThreadingWSGIServer
from prometheus_client.registry import Collector

from devhook.errors import BadInput

_READY = {"/ready": lambda: True}


def _registry(collector: Collector) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(collector)
    return registry


def as_text(collector: Collector) -> str:
    return generate_latest(_registry(collector)).decode()


def as_json(collector: Collector) -> object:
    samples = (sample for family in collector.collect() for sample in family.samples)
    return {"metrics": [{"name": s.name, "labels": s.labels, "value": s.value} for s in samples]}


class _OneAtATime(Collector):
    """A scrape forks, and its child must not inherit a lock from another thread's scrape."""

    def __init__(self, collector: Collector) -> None:
        self.collector = collector
        self.lock = threading.Lock()

    def collect(self) -> Iterable[Metric]:
        with self.lock:
            return list(self.collector.collect())


class _Handler(WSGIRequestHandler):
    # A client that says nothing would keep its thread for good.
    timeout = 3

    def handle(self) -> None:
        with suppress(OSError):
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        """A line for each scrape would only fill the journal."""


def listen(
    collector: Collector, address: str, probes: Mapping[str, Callable[[], bool]] = _READY
) -> WSGIServer:
    """`probes` has the kubelet's, by their paths. Every other path has the metrics."""
    host, _, port = address.rpartition(":")
    host = host.strip("[]") or "127.0.0.1"
    if not (port.isdecimal() and len(port) < 6 and int(port) < 1 << 16):
        raise BadInput(f"--listen {address}: expected PORT or HOST:PORT")

    class Server(ThreadingWSGIServer):
        request_queue_size = socket.SOMAXCONN
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    metrics = make_wsgi_app(_registry(_OneAtATime(collector)))

    def application(environ: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        if not (probe := probes.get(environ["PATH_INFO"])):
            return metrics(environ, respond)  # type: ignore[no-any-return]
        respond("200 OK" if probe() else "503 Service Unavailable", [])
        return []

    try:
        server = make_server(host, int(port), application, Server, _Handler)
    except OSError as error:
        raise BadInput(f"--listen {address}: {error.strerror}") from None
    print(f"devhook: serving metrics on {host} port {server.server_port}", file=sys.stderr, flush=True)
    return server
