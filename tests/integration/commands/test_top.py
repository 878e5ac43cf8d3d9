import copy

import msgspec
import pytest
from rich.console import Console

from dyn_cli.commands.manage.top import render_status
from dyn_cli.core.kv_offload import TierStats
from dyn_cli.ipc.status import ServerStatus
from tests.support.cli import invoke_dyn

pytestmark = pytest.mark.slow


def test_without_a_terminal_top_prints_one_plain_table(sim):
    shown = invoke_dyn("top", "--url", sim.url, "--interval", 0.1).stdout
    assert [line.split()[:3] for line in shown.splitlines()[-2:]] == [
        [f"worker-1.{rank}", "sim", "ready"] for rank in range(2)
    ]
    assert "\x1b" not in shown


@pytest.mark.parametrize("width", [80, 120])
def test_the_table_fits_the_terminal_with_every_tier(sim, width):
    before = msgspec.convert(sim.http.get("/dyn/status").json(), ServerStatus)
    now = copy.deepcopy(before)
    rank = now.workers[0].ranks[0]
    rank.engine_running, rank.engine_waiting, now.workers[0].restarts = 256, 1024, 12
    rank.output_tokens += 24_000
    rank.requests, rank.first_token_seconds = rank.requests + 2, rank.first_token_seconds + 3
    rank.prompt_tokens, rank.actual_cached_tokens = 1600, 960
    rank.cached_blocks, rank.host_blocks, rank.disk_blocks = rank.capacity_blocks, 50, 25
    rank.tiers = {
        tier: TierStats(capacity_blocks=100, loaded_blocks=loaded)
        for tier, loaded in (("host", 30), ("disk", 10))
    }
    console = Console(width=width)
    with console.capture() as screen:
        console.print(render_status("server", now, before, 2, width))
    row = next(line for line in screen.get().splitlines() if line.startswith("worker-0.0"))
    assert row.split()[-7:] == [
        "256/1024",
        "12,000",
        "1,500",
        "100%/30%",
        "50%/20%",
        "25%/10%",
        "12",
    ]
