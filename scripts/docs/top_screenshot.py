"""Draws docs/top.svg from a running tree of sim workers: python -m scripts.picture_top"""

import re
import subprocess
import tempfile
import time
from pathlib import Path

import msgspec
from rich.console import Console

from dyn_cli.commands.manage.top import draw
from dyn_cli.ipc.status import ServerStatus
from tests.support.models import model_dir
from tests.support.server import DYN, Server, wait_until

WIDTH, INTERVAL_S = 100, 2
TREE = "--backend sim --served-model-name smol --dyn-workers 4 --num-blocks 512 --step-ms 15"
TIERS = "--dyn-kv-host-blocks 640 --dyn-kv-disk-size 64MiB --dyn-kv-disk-dir"
LOAD = "-c 24 -n 100000 --turns 6 --prompt-tokens 600 --max-tokens 48 --think-ms 400"


def status(server: Server) -> ServerStatus:
    return msgspec.convert(server.http.get("/dyn/status").json(), ServerStatus)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(model_dir(), *TREE.split(), *TIERS.split(), folder) as server,
        subprocess.Popen([DYN, "bench", server.ready().url, *LOAD.split()]) as load,
    ):
        try:
            wait_until(lambda: server.total("requests") > 400)
            before = status(server)
            time.sleep(INTERVAL_S)
            view = draw(server.url, status(server), before, INTERVAL_S, WIDTH)
        finally:
            load.kill()
    console = Console(record=True, width=WIDTH, force_terminal=True, highlight=False)
    console.print(view)
    # Without its web fonts, the picture fetches nothing.
    picture = re.sub(r"@font-face \{.*?\}\s*", "", console.export_svg(title="dyn top"), flags=re.S)
    Path(__file__).parents[2].joinpath("docs/top.svg").write_text(picture)
