"""The way from a record to an Event, against a stand-in for an API server that is in trouble."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from devhook.agent.cluster import Cluster
from devhook.agent.pod_container import PodContainer
from devhook.agent.pod_events import PodEvents
from devhook.errors import Problem
from devhook.records import messages, stores


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.calls, self.events = 0, []
        # Gives the status and the headers of the answer to an Event.
        self.answer = lambda event: (201, {})


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        status, headers = self.server.answer(event := json.loads(body))
        self.server.calls += 1
        if status == 201:
            self.server.events.append(event)
        else:
            body = json.dumps({"kind": "Status", "code": status, "message": f"status {status}"}).encode()
        self.send_response(status)
        for name, value in {
            **headers,
            "Content-Type": "application/json",
            "Content-Length": len(body),
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "stores_of", lambda uid: [str(tmp_path)])
    (tmp_path / stores.AGENTS).mkdir()
    with Server() as server:
        config = {
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "clusters": [{"name": "a", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "users": [{"name": "a", "user": {"token": "none"}}],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def warn(*containers):
    """Each is in the namespace of its first letter. Returns what posts their Events."""
    for name in containers:
        messages.record_warnings({"container": name}, "", [Problem("x", "y", "z")])
    pods = {name: PodContainer(name[0], name, name, "main") for name in containers if name != "no pod's"}
    return PodEvents(Cluster("node1", "/no/account"), pods)


def posted(server):
    return [event["involvedObject"]["name"] for event in server.events]


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"Retry-After": 20}, 20),
        (503, {"Retry-After": "Fri, 1 Jan 2027"}, 1),
        (429, {"Retry-After": 9999}, 300),
    ],
)
def test_no_call_is_made_for_as_long_as_the_server_asks(server, monkeypatch, status, headers, seconds):
    clock = [1000]
    monkeypatch.setattr("devhook.agent.cluster.time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    server.answer = lambda event: (status, headers)
    events = warn("a1", "a2", "b1")

    for clock[0] in (1000, 1000, 1000 + seconds - 0.1):
        with pytest.raises(Exception, match=r"status|waiting"):
            events.post_new()
    assert server.calls == 1

    clock[0], server.answer = 1000 + seconds, lambda event: (201, {})
    events.post_new()
    assert posted(server) == ["a1", "a2", "b1"]


def test_event_that_is_turned_down_is_tried_again_and_holds_up_no_other_namespaces(server):
    server.answer = lambda event: (403 if event["metadata"]["namespace"] == "a" else 201, {})
    events = warn("a1", "a2", "no pod's", "b1")

    with pytest.raises(Exception, match="status 403"):
        events.post_new()
    assert (posted(server), server.calls) == (["b1"], 2)

    server.answer = lambda event: (201, {})
    events.post_new()
    events.post_new()
    assert posted(server) == ["b1", "a1", "a2"]


def test_records_wait_an_hour_for_the_agent_however_many_follow(server, tmp_path, monkeypatch):
    monkeypatch.setattr(messages, "KEPT", 4)
    names = [f"a{number}" for number in range(10)]

    warn(*names).post_new()
    assert posted(server) == names

    later = time.time_ns() + 3601 * 10**9
    monkeypatch.setattr(time, "time_ns", lambda: later)
    warn("b1").post_new()
    assert posted(server)[10:] == ["b1"] and len(list((tmp_path / "warnings").iterdir())) == 4


def test_records_that_wait_are_bounded(server, tmp_path, monkeypatch):
    monkeypatch.setattr(messages, "KEPT", 2)
    monkeypatch.setattr(stores, "MAX_FILES", 5)

    warn(*(f"a{number}" for number in range(8))).post_new()

    assert posted(server) == ["a3", "a4", "a5", "a6", "a7"]
