"""`dyn chat`, `dyn top` and `dyn doctor`."""

import contextlib
import copy
import json
import os
import pty
import subprocess

import httpx
import msgspec
import pytest
from rich.console import Console

from dyn_cli.commands.manage.address import ServerAddress
from dyn_cli.commands.manage.servers import find_address
from dyn_cli.commands.manage.top import draw
from dyn_cli.core.kv_offload import TierStats
from dyn_cli.ipc.status import ServerStatus
from tests.support.chats import say
from tests.support.server import DYN, environment, run_dyn

pytestmark = pytest.mark.slow


def answer(sim, *texts):
    messages = [say(("user", "assistant")[n % 2], text) for n, text in enumerate(texts)]
    return sim.chat(messages, max_tokens=4).json()["choices"][0]["message"]["content"]


def test_one_answer_to_an_argument_and_a_pipe(sim):
    result = sim.command("chat", "--max-tokens", 4, "Sum", "up:", stdin="Text.\n")
    assert result.stdout == answer(sim, "Sum up:\n\nText.") + "\n"
    refused = sim.command("chat", "--model", "green", "Hi")
    assert (refused.returncode, refused.stdout, "red, blue" in refused.stderr) == (1, "", True)


def test_a_conversation_on_a_terminal_remembers_its_turns(sim):
    ours, theirs = pty.openpty()
    command = [DYN, "chat", "--url", sim.url, "--max-tokens", "4"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(command, env=environment(TERM="dumb"), **streams) as chat:
        os.close(theirs)
        screen = b""
        for turn, line in enumerate((b"One\n", b"Two\n", b"/exit\n"), 1):
            while screen.count(b"\n> ") < turn:
                screen += os.read(ours, 4096)
            os.write(ours, line)
        with contextlib.suppress(OSError):
            while os.read(ours, 4096):
                pass
    os.close(ours)
    assert chat.returncode == 0
    assert answer(sim, "One", answer(sim, "One"), "Two") in screen.decode()


def test_off_a_terminal_top_prints_one_plain_table(sim):
    shown = sim.command("top", "--interval", 0.1).stdout
    assert [line.split()[:3] for line in shown.splitlines()[-2:]] == [
        [f"worker-1.{rank}", "sim", "ready"] for rank in range(2)
    ]
    assert "\x1b" not in shown


@pytest.mark.parametrize("width", [80, 120])
def test_the_figures_fit_with_every_tier(sim, width):
    before = msgspec.convert(sim.http.get("/dyn/status").json(), ServerStatus)
    rank = (now := copy.deepcopy(before)).workers[0].ranks[0]
    rank.engine_running, rank.engine_waiting, now.workers[0].restarts = 256, 1024, 12
    rank.output_tokens += 24_000
    rank.requests, rank.first_token_seconds = rank.requests + 2, rank.first_token_seconds + 3
    rank.prompt_tokens, rank.actual_cached_tokens = 1600, 960
    rank.cached_blocks, rank.host_blocks, rank.disk_blocks = rank.capacity_blocks, 50, 25
    rank.tiers = {
        tier: TierStats(capacity_blocks=100, loaded_blocks=loaded)
        for tier, loaded in (("host", 30), ("disk", 10))
    }
    with (console := Console(width=width)).capture() as screen:
        console.print(draw("tree", now, before, 2, width))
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


def test_the_doctor_names_each_problem_with_its_fix(sim, model):
    well = run_dyn("doctor", model, "--backend", "sim", "--port", 0)
    assert (well.returncode, well.stdout.split()[-4:]) == (
        0,
        ["sim", "takes", "these", "arguments"],
    )
    ill = run_dyn("doctor", model, "--backend", "vllm", "--port", httpx.URL(sim.url).port, "--json")
    checks = json.loads(ill.stdout)["checks"]
    problems = {c["check"]: c["detail"] for c in checks if c["result"] == "problem"}
    assert (ill.returncode, list(problems)) == (1, ["port", "launch"])
    assert "--port 0" in problems["port"]
    assert "pip install" in problems["launch"]
    assert not json.loads(run_dyn("doctor", "--backend", "nope", "--json").stdout)["ok"]
    assert "problem  model" in run_dyn("doctor", "nobody/nothing", "--port", 0).stdout


def test_the_variables_that_serve_takes_suit_its_clients(tmp_path):
    environ = {"DYN_API_KEY": "a,b", "DYN_NAME": "p", "DYN_STATE_DIR": str(tmp_path)}
    address = find_address("http://127.0.0.1:1", "p", None, environ)
    assert address == ServerAddress.parse("http://127.0.0.1:1", "a")
