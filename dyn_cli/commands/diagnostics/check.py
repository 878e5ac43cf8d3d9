"""`dyn check`: is dyn's own processing safe for this model? It loads no weights."""

import asyncio
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from dyn_cli.commands.diagnostics.check_report import Comparison, Report
from dyn_cli.config import command_line
from dyn_cli.config.options import CHECK_OPTIONS
from dyn_cli.config.settings import ProcessorSettings, ServerSettings
from dyn_cli.core.errors import ConfigError
from dyn_cli.ipc.control import ParityResults, StartupPhase
from dyn_cli.launcher.admin.run_dir import open_run_dir
from dyn_cli.launcher.console.plain import Console, open_console, write_line
from dyn_cli.launcher.devices.machine import inspect_machine
from dyn_cli.launcher.models.source import ModelSource
from dyn_cli.launcher.planning.interpreter import Interpreter
from dyn_cli.launcher.planning.pools import PoolPlan, plan_pools
from dyn_cli.launcher.planning.processors import Stages, choose_stages
from dyn_cli.launcher.process_manager import open_process_manager
from dyn_cli.processing.model_support import inspect_model_support
from dyn_cli.processing.parity import (
    ParityCase,
    build_output_cases,
    build_prompt_cases,
    run_parity_case,
)
from dyn_cli.processing.postprocessor import default_postprocessor
from dyn_cli.processing.preprocessor import default_preprocessor
from dyn_cli.worker.jobs import ParityJob


def check(settings: ServerSettings, environ: Mapping[str, str]) -> bool:
    """Prints the report. False if dyn and the engine differ."""
    _refuse_serving_flags(settings)
    console = open_console(environ)
    if len(settings.pools) > 1:
        raise ConfigError(
            "dyn check takes one model, and the file has several pools. Name MODEL alone."
        )
    (pool,) = plan_pools(settings, inspect_machine(environ), environ)
    for notice in pool.notices:
        console.say(notice)
    try:
        no_gpus = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
        report = asyncio.run(_compare(pool, console, {**environ, **no_gpus}))
    finally:
        console.end_startup()
    write_line(sys.stdout, report.as_json() if settings.json else report.as_text())
    return report.agrees


def _refuse_serving_flags(settings: ServerSettings) -> None:
    """A config file may hold them, since it is shared with `dyn serve`."""
    typed = [name for name, s in settings.resolved.items() if s.origin == command_line.ORIGIN]
    foreign = [f"--{name}" for name in typed if name not in CHECK_OPTIONS]
    foreign += [flag.args[0] for flag in settings.pools[0].command_line_flags]
    if foreign:
        raise ConfigError(
            f"{foreign[0]} has no meaning for dyn check. `dyn check --help` lists its options."
        )


async def _compare(pool: PoolPlan, console: Console, environ: Mapping[str, str]) -> Report:
    name, python = pool.backend.name, Interpreter.find(pool.settings.python)
    python.require(pool.backend, processors=True)
    automatic = ProcessorSettings(engine=None, factory=None)
    settings = replace(pool.settings.processing, pre=automatic, post=automatic)
    comparisons = []
    with open_run_dir(None) as files:
        async with open_process_manager(files, console, environ) as children:
            card = await ModelSource(pool.settings, children).card()
            stages = choose_stages(card, inspect_model_support(card), settings, pool.backend)
            if ours := _dyns_outcomes(stages):
                console.show_phase(name, StartupPhase("running its own processors"))
                job = ParityJob(backend=name, card=stages.card, trials=[trial for trial, _ in ours])
                theirs = await children.ask(
                    name, "dyn_cli.worker.subprocesses.parity", job, ParityResults, python.path
                )
                console.show_phase(name, StartupPhase("done"), done=True)
                pairs = zip(ours, theirs.outcomes, strict=True)
                comparisons = [Comparison(*mine, engines) for mine, engines in pairs]
    return Report(pool.settings.model, pool.backend, stages, comparisons)


def _dyns_outcomes(stages: Stages) -> list[tuple[ParityCase, dict[str, Any]]]:
    """For the stages that dyn would run itself. The others have nothing to differ from."""
    card = stages.card
    preprocesses, postprocesses = (
        s.code == "dyn" for s in (stages.preprocessor, stages.postprocessor)
    )
    if not (preprocesses or postprocesses):
        return []
    # Even without a template that dyn can run, its tokenizer makes the replies' tokens.
    pre = default_preprocessor(
        card if preprocesses else msgspec.structs.replace(card, chat_templates={})
    )
    post = default_postprocessor(card)
    trials = build_prompt_cases(card) if preprocesses else []
    trials += build_output_cases(card, pre) if postprocesses else []
    return [(trial, run_parity_case(trial, pre, post)) for trial in trials]
