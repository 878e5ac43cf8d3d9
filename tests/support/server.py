"""Runs the real `dyn` command, and talks to it as a client would."""

import atexit
import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
import psutil

DYN = str(Path(sys.executable).with_name("dyn"))
_STATE = tempfile.TemporaryDirectory(prefix="t-")  # so no test finds a developer's server
atexit.register(_STATE.cleanup)
HELLO = [{"role": "user", "content": "Hello!"}]


def wait_until(condition, timeout_s=60):
    """Return the first true value of `condition()`."""
    started_at = time.monotonic()
    while not (value := condition()):
        waited_s = time.monotonic() - started_at
        assert waited_s < timeout_s, f"gave up waiting for {condition}"
        # Most conditions cost a request, which takes CPU time from the thing that is waited for.
        time.sleep(min(0.1, 0.02 + waited_s / 25))
    return value


def environment(**changes):
    """Return an offline environment without telemetry or the developer's settings. None unsets."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("DYN_")}
    env |= {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "DO_NOT_TRACK": "1",
        "DYN_STATE_DIR": _STATE.name,
        "CUDA_VISIBLE_DEVICES": os.environ.get("DYN_TEST_GPUS", ""),
        "PYTHONDONTWRITEBYTECODE": None,  # engines start three times slower without bytecode
    }
    return {name: str(value) for name, value in (env | changes).items() if value is not None}


def run_dyn(*args, env=None, cwd=None, prefix=(), stdin=""):
    """Run a dyn command that ends by itself, and return the completed process."""
    command = [*prefix, DYN, *map(str, args)]
    env = environment(**env or {})
    return subprocess.run(
        command, input=stdin, capture_output=True, text=True, env=env, cwd=cwd, timeout=900
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def read_events(response):
    """Yield the JSON of each server-sent event, and "[DONE]" as a string."""
    for line in filter(None, response.iter_lines()):
        if line == ": keep-alive":  # a real engine's restart can take that long
            continue
        assert line.startswith("data: ")
        yield "[DONE]" if line == "data: [DONE]" else json.loads(line.removeprefix("data: "))


def read_typed_events(response):
    """Return the JSON of each server-sent event, checking that the event's name is its type."""
    assert response.status_code == 200, response.text
    events = []
    for frame in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = frame.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


class Server:
    """A running `dyn serve`, which is killed with all of its descendants when its block ends."""

    def __init__(self, *args, env=None, port=0, cwd=None, dyn=DYN, role="serve", prefix=()):
        self._folder = tempfile.TemporaryDirectory(prefix="t-")
        self.folder = Path(self._folder.name)
        self.ready_file = self.folder / "ready.json"
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)
        own = ["--dyn-ready-file", self.ready_file, *(("--port", port) if role != "worker" else ())]
        with (self.folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                list(map(str, [*prefix, dyn, role, *own, *args])),
                stdout=log,
                stderr=log,
                env=environment(TMPDIR=self.folder, **env or {}),
                cwd=cwd,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind:
            print(self.log)
        processes = self.descendants()
        self.http.close()
        if "COVERAGE_PROCESS_CONFIG" in os.environ:  # a killed process saves no coverage data
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(20)
        self.process.kill()
        self.process.wait()
        wait_until(lambda: not any(map(is_running, processes)))
        self._folder.cleanup()

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def ready(self, timeout_s=500):
        wait_until(lambda: self.ready_file.exists() or self.process.poll() is not None, timeout_s)
        assert self.process.poll() is None, self.log
        self.url = json.loads(self.ready_file.read_text())["url"]
        if self.url.startswith("http"):  # `dyn worker` reports etcd's address
            self.http.base_url = self.url
        return self

    def wait_for_log(self, text, timeout_s=60):
        wait_until(lambda: text in self.log, timeout_s)

    def exit_status(self):
        return self.process.wait(120)

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.exit_status()

    def press_ctrl_c(self):
        """Signal the whole foreground process group, as a terminal does."""
        os.killpg(self.process.pid, signal.SIGINT)

    def descendants(self):
        if self.process.poll() is not None:
            return []
        return psutil.Process(self.process.pid).children(recursive=True)

    def openai(self):
        client = httpx.Client(trust_env=False)
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="unused", max_retries=0, http_client=client
        )

    def anthropic(self):
        import anthropic

        client = anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(
            base_url=self.url, api_key="unused", max_retries=0, http_client=client
        )

    def health(self):
        return self.http.get("/health").status_code

    def model(self):
        return self.http.get("/dyn/status").json()["models"][0]

    def stages(self):
        return self.model()["preprocessor"]["code"], self.model()["postprocessor"]["code"]

    def workers(self):
        return self.http.get("/dyn/status").json()["workers"]

    def command(self, *args, **options):
        """Run a dyn command against this server."""
        return run_dyn(*args, env={"DYN_URL": self.url}, **options)

    def states(self):
        return [worker["state"] for worker in self.workers()]

    def signal_busy_worker(self, number=signal.SIGKILL):
        """Wait until a worker has a request, signal it, and return its status from before."""

        def busy():
            workers = (w for w in self.workers() if w["state"] == "ready")
            return next((w for w in workers if any(r["active_requests"] for r in w["ranks"])), None)

        os.kill((worker := wait_until(busy))["pid"], number)
        wait_until(lambda: worker["pid"] not in [w["pid"] for w in self.workers() if w["ranks"]])
        return worker

    def wait_until_all_ready(self):
        wait_until(lambda: set(self.states()) == {"ready"}, 500)

    def total(self, field):
        return sum(rank[field] for worker in self.workers() for rank in worker["ranks"])

    def wait_until_idle(self):
        fields = ("active_requests", "engine_running", "engine_waiting")
        wait_until(lambda: not any(map(self.total, fields)))

    def chat(self, messages=HELLO, **fields):
        return self.http.post("/v1/chat/completions", json={"messages": messages, **fields})

    def complete(self, prompt, **fields):
        return self.http.post("/v1/completions", json={"prompt": prompt, **fields})

    @contextlib.contextmanager
    def stream(self, messages=HELLO, *, after=0, **fields):
        """Open a streamed chat, and yield its events from number `after` on."""
        body = {"messages": messages, "stream": True, **fields}
        with self.http.stream("POST", "/v1/chat/completions", json=body) as response:
            assert response.status_code == 200, response.read()
            events = read_events(response)
            assert len(list(itertools.islice(events, after))) == after
            yield events

    @contextlib.contextmanager
    def unread_request(self, route="/v1/chat/completions", **fields):
        """Send a request without reading the response, and disconnect when the block ends."""
        body, url = json.dumps(fields).encode(), httpx.URL(self.url)
        head = f"POST {route} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n"
        with socket.create_connection((url.host, url.port)) as connection:
            connection.sendall(head.encode() + body)
            yield


def join_text(events):
    return "".join(
        choice["delta"].get("content") or ""
        for event in events
        if event != "[DONE]"
        for choice in event["choices"]
    )
