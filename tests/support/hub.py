"""A stand-in for the Hugging Face Hub on loopback, with the calls that downloads use."""

import collections
import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "c" * 40


class FakeHub(ThreadingHTTPServer):
    """A hub with two repositories: `org/model`, which has the given files, and `org/gated`."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _HubRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = files
        self.tokens = set()
        self.downloads = collections.Counter()
        self.weights_unblocked = threading.Event()
        self.weights_unblocked.set()


@contextlib.contextmanager
def run_hub(files):
    """Yield a hub that serves on loopback. Clear `weights_unblocked` to stall a download."""
    with FakeHub(files) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,)).start()
        try:
            yield hub
        finally:
            hub.weights_unblocked.set()
            hub.shutdown()


class _HubRequestHandler(BaseHTTPRequestHandler):
    """The model-info and file routes, with the error codes that huggingface_hub reads."""

    def do_GET(self):
        files = self.server.files
        match urlsplit(self.path).path.strip("/").split("/"):
            case ["api", "models", "org", "model" | "gated" as name, *revision]:
                if revision and revision[1] not in ("main", COMMIT):
                    return self._send(404, {"X-Error-Code": "RevisionNotFound"})
                siblings = [{"rfilename": file, "size": len(data)} for file, data in files.items()]
                info = {"id": f"org/{name}", "sha": COMMIT, "siblings": siblings}
                return self._send(200, {}, json.dumps(info).encode())
            case ["org", "gated", *_]:
                return self._send(403, {"X-Error-Code": "GatedRepo"})
            case ["org", "model", "resolve", _, *parts] if (file := "/".join(parts)) in files:
                self.server.tokens.add(self.headers.get("Authorization"))
                if self.command == "GET":
                    self.server.downloads[file] += 1
                    if file.endswith(".safetensors"):
                        self.server.weights_unblocked.wait(120)
                etag = hashlib.sha256(files[file]).hexdigest()
                return self._send(200, {"ETag": f'"{etag}"', "X-Repo-Commit": COMMIT}, files[file])
        return self._send(404, {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def _send(self, status, headers, body=b""):
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    def log_message(self, *_):
        pass
