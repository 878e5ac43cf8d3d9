"""Redraw docs/top.svg from a server of sim workers under load.

Run it with `python -m scripts.docs.top_screenshot`. The picture differs on every run, so it is not
one of the pages that `python -m scripts.docs` generates.
"""

import re
import subprocess
import tempfile
import time
from pathlib import Path

import msgspec
from rich.console import Console, RenderableType

from dyn_cli.commands.manage.top import render_status
from dyn_cli.ipc.status import ServerStatus
from tests.support.models import model_dir
from tests.support.server import DYN, Server, wait_until

PICTURE = Path(__file__).parents[2] / "docs/top.svg"
COLUMNS = 100
INTERVAL_S = 2
SERVER_FLAGS = (
    "--backend sim --served-model-name smol --dyn-workers 4 --num-blocks 512 --step-ms 15 "
    "--dyn-kv-host-blocks 640 --dyn-kv-disk-size 64MiB"
)
BENCH_FLAGS = "-c 24 -n 100000 --turns 6 --prompt-tokens 600 --max-tokens 48 --think-ms 400"


def fetch_status(server: Server) -> ServerStatus:
    return msgspec.convert(server.http.get("/dyn/status").json(), ServerStatus)


def render_busy_server() -> RenderableType:
    """Return the table of `dyn top` once every cache tier is in use."""
    with (
        tempfile.TemporaryDirectory() as cache_dir,
        Server(model_dir(), *SERVER_FLAGS.split(), "--dyn-kv-disk-dir", cache_dir) as server,
        subprocess.Popen([DYN, "bench", server.ready().url, *BENCH_FLAGS.split()]) as bench,
    ):
        try:
            wait_until(lambda: server.total("requests") > 400)
            before = fetch_status(server)
            time.sleep(INTERVAL_S)
            return render_status(server.url, fetch_status(server), before, INTERVAL_S, COLUMNS)
        finally:
            bench.kill()


if __name__ == "__main__":
    console = Console(record=True, width=COLUMNS, force_terminal=True, highlight=False)
    console.print(render_busy_server())
    # Remove the web fonts, so that viewing the picture fetches nothing.
    svg = re.sub(r"@font-face \{.*?\}\s*", "", console.export_svg(title="dyn top"), flags=re.DOTALL)
    PICTURE.write_text(svg)
