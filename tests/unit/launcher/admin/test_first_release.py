"""The commands must find and stop a server of the first release, which a stand-in plays here."""

import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import msgspec

from tests.support.server import run_dyn

OUTCOME = {
    "type": "Outcome",
    "tree": {
        "name": "old",
        "pid": 1,
        "url": "http://127.0.0.1:1",
        "state": "ready",
        "log": None,
        "frontends": [],
        "api_key": None,
        "workers": [],
    },
    "failure": None,
}


def serve_until_stopped(listener):
    """Reply to each request with a log line and the outcome, and return the stop request."""
    while True:
        connection, _ = listener.accept()
        with connection, connection.makefile("rb") as reader:
            header = reader.read(4)
            if not header:  # the registry only checks that something listens
                continue
            request = msgspec.msgpack.decode(reader.read(*struct.unpack(">I", header)))
            for reply in ({"type": "Said", "source": "dyn", "text": "Hello."}, OUTCOME):
                payload = msgspec.msgpack.encode(reply)
                connection.sendall(struct.pack(">I", len(payload)) + payload)
        if request["type"] == "Stop":
            return request


def test_status_and_stop_work_with_a_server_of_the_first_release(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a relative socket path is always short enough
    (tmp_path / "old.tree").symlink_to("desk")
    env = {"DYN_STATE_DIR": tmp_path}
    with socket.create_server("desk", family=socket.AF_UNIX) as listener:
        listener.settimeout(60)
        with ThreadPoolExecutor(1) as threads:
            serving = threads.submit(serve_until_stopped, listener)
            status, stop = run_dyn("status", env=env), run_dyn("stop", env=env)
    assert status.stdout.startswith("old: ready at http://127.0.0.1:1")
    assert (stop.returncode, serving.result()) == (0, {"type": "Stop", "force": False})
