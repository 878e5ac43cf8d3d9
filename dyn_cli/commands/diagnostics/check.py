"""`dyn check`, which compares dyn's built-in processors with the engine's for one model.

The command runs the same prompts and model outputs through both, and loads no weights.
"""

import asyncio
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from dyn_cli.commands.diagnostics.check_report import CaseComparison, ParityReport
from dyn_cli.config.options import OPTIONS
from dyn_cli.config.settings import ProcessorSettings, ServerSettings
from dyn_cli.config.sources import COMMAND_LINE_ORIGIN
from dyn_cli.core.errors import ConfigError
from dyn_cli.ipc.control import ParityResults, StartupPhase
from dyn_cli.launcher.admin.run_dir import open_run_dir
from dyn_cli.launcher.console.plain import Console, open_console, write_line
from dyn_cli.launcher.devices.machine import inspect_machine
from dyn_cli.launcher.models.source import ModelSource
from dyn_cli.launcher.planning.interpreter import Interpreter
from dyn_cli.launcher.planning.pools import PoolPlan, plan_pools
from dyn_cli.launcher.planning.processors import ProcessorPlan, choose_processors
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
    """Print the report, and return whether dyn and the engine agree on every case."""
    _reject_serving_flags(settings)
    console = open_console(environ)
    if len(settings.pools) > 1:
        raise ConfigError(
            "dyn check takes one model, but the config file has several pools. Pass MODEL instead."
        )
    (pool,) = plan_pools(settings, inspect_machine(environ), environ)
    for notice in pool.notices:
        console.info(notice)
    try:
        no_gpus = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
        report = asyncio.run(_compare(pool, console, {**environ, **no_gpus}))
    finally:
        console.end_startup()
    write_line(sys.stdout, report.format_json() if settings.json else report.format_text())
    return report.agrees


def _reject_serving_flags(settings: ServerSettings) -> None:
    """Reject serving flags on the command line. A config file may have them, for `dyn serve`."""
    typed = [name for name, s in settings.resolved.items() if s.origin == COMMAND_LINE_ORIGIN]
    rejected = [f"--{name}" for name in typed if "check" not in OPTIONS[name].commands]
    rejected += [flag.args[0] for flag in settings.pools[0].command_line_flags]
    if rejected:
        raise ConfigError(
            f"{rejected[0]} has no meaning for dyn check. `dyn check --help` lists its options."
        )


async def _compare(pool: PoolPlan, console: Console, environ: Mapping[str, str]) -> ParityReport:
    name, python = pool.backend.name, Interpreter.find(pool.settings.python)
    python.require(pool.backend, processors=True)
    automatic = ProcessorSettings(engine=None, factory=None)
    settings = replace(pool.settings.processing, pre=automatic, post=automatic)
    comparisons = []
    with open_run_dir(None) as run_dir:
        async with open_process_manager(run_dir, console, environ) as processes:
            card = await ModelSource(pool.settings, processes).fetch_card(run_dir)
            processors = choose_processors(
                card, inspect_model_support(card), settings, pool.backend
            )
            builtin_results = _run_builtin_processors(processors)
            if builtin_results:
                console.show_phase(name, StartupPhase("running its own processors"))
                cases = [case for case, _ in builtin_results]
                job = ParityJob(backend=name, card=processors.card, cases=cases)
                engine_results = await processes.run_job(
                    name, "dyn_cli.worker.subprocesses.parity", job, ParityResults, python.path
                )
                console.show_phase(name, StartupPhase("done"), done=True)
                pairs = zip(builtin_results, engine_results.outcomes, strict=True)
                comparisons = [CaseComparison(*builtin, engine) for builtin, engine in pairs]
    return ParityReport(pool.settings.model, pool.backend, processors, comparisons)


def _run_builtin_processors(processors: ProcessorPlan) -> list[tuple[ParityCase, dict[str, Any]]]:
    """Return each case with dyn's outcome, for the processors that `dyn serve` would run itself."""
    card = processors.card
    preprocesses = processors.preprocessor.code == "dyn"
    postprocesses = processors.postprocessor.code == "dyn"
    if not (preprocesses or postprocesses):
        return []
    # Even if dyn cannot render the template, its tokenizer encodes the sample model outputs.
    pre = default_preprocessor(
        card if preprocesses else msgspec.structs.replace(card, chat_templates={})
    )
    post = default_postprocessor(card)
    cases = build_prompt_cases(card) if preprocesses else []
    cases += build_output_cases(card, pre) if postprocesses else []
    return [(case, run_parity_case(case, pre, post)) for case in cases]
