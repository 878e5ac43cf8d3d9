"""The first workers are started with a guessed placement, and are used only if that was right."""

from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from dyn_cli.config.resolution import resolve_settings
from dyn_cli.launcher.devices.allocator import Placement
from dyn_cli.launcher.devices.machine import Machine
from dyn_cli.launcher.executors.early_start import EarlyWorkers
from dyn_cli.launcher.planning.interpreter import Interpreter
from dyn_cli.launcher.planning.pools import plan_pools

MACHINE = Machine(gpus=list("0123"), cores=[0, 1])


async def start_early(command_line):
    """Return the early workers, their pool, and each one's process by the GPUs that it sees."""
    children = {}

    def spawn(*_, placement, **__):
        return children.setdefault(",".join(placement.gpus), Mock(status=None))

    processes = SimpleNamespace(spawn=AsyncMock(side_effect=spawn))
    workers = EarlyWorkers(SimpleNamespace(machine=MACHINE, environ={}, processes=processes))
    (pool,) = plan_pools(resolve_settings(command_line.split(), {}), MACHINE, {})
    python = Interpreter.find(None)
    await workers.start([pool], [python])
    return workers, SimpleNamespace(plan=pool, python=python), children


def place_on(*gpus):
    return Placement("", env=MACHINE.build_environment(gpus))


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("--backend vllm", ["0"]),
        ("--backend vllm -tp 2 --dyn-workers 2", ["0,1", "2,3"]),
        ("--backend vllm --tensor_parallel_size=2 -dp 2", ["0,1,2,3"]),
        ("--backend vllm --dyn-gpus 3,1 --dyn-workers 2", ["3", "1"]),
        ("--backend sglang --tp 2 --max-total-tokens 9", ["0,1"]),
        ("--backend trtllm --tp_size 4", ["0,1,2,3"]),
        ("--backend transformers --dyn-workers 2", ["0", "1"]),
        ("--backend vllm -tp 8", []),
    ],
)
async def test_the_gpus_are_guessed_from_the_engines_flags(command_line, expected):
    _, _, children = await start_early(command_line)
    assert list(children) == expected


async def test_a_process_is_taken_once_and_only_for_its_own_gpus():
    workers, pool, children = await start_early("--backend vllm --dyn-workers 2")
    assert workers.take(pool, place_on("1")) is children["1"]
    assert workers.take(pool, place_on("0", "2")) is None
    assert (children["0"].kill.called, children["1"].kill.called) == (True, False)
    assert workers.take(pool, place_on("0")) is None


async def test_a_process_that_has_died_is_not_taken():
    workers, pool, children = await start_early("--backend vllm")
    children["0"].status = -9
    assert workers.take(pool, place_on("0")) is None
