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
from dyn_cli.config.settings import Settings, StageSettings
from dyn_cli.core.errors import ConfigError
from dyn_cli.ipc.control import Phase, Tried
from dyn_cli.launcher.admin.run_dir import run_files
from dyn_cli.launcher.console.plain import Display, open_display, write
from dyn_cli.launcher.devices.machine import inspect_machine
from dyn_cli.launcher.models.source import ModelSource
from dyn_cli.launcher.planning.interpreter import Interpreter
from dyn_cli.launcher.planning.pools import Pool, plan
from dyn_cli.launcher.planning.processors import Stages, choose_stages
from dyn_cli.launcher.process_manager import children_of
from dyn_cli.processing.model_support import survey
from dyn_cli.processing.parity import Trial, prompt_trials, reply_trials, run_trial
from dyn_cli.processing.postprocessor import default_postprocessor
from dyn_cli.processing.preprocessor import default_preprocessor
from dyn_cli.worker.jobs import TrialJob


def check(settings: Settings, environ: Mapping[str, str]) -> bool:
    """Prints the report. False if dyn and the engine differ."""
    _refuse_serving_flags(settings)
    display = open_display(environ)
    if len(settings.pools) > 1:
        raise ConfigError(
            "dyn check takes one model, and the file has several pools. Name MODEL alone."
        )
    (pool,) = plan(settings, inspect_machine(environ), environ)
    for notice in pool.notices:
        display.say(notice)
    try:
        no_gpus = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
        report = asyncio.run(_compare(pool, display, {**environ, **no_gpus}))
    finally:
        display.settle()
    write(sys.stdout, report.as_json() if settings.json else report.as_text())
    return report.agrees


def _refuse_serving_flags(settings: Settings) -> None:
    """A config file may hold them, since it is shared with `dyn serve`."""
    typed = [name for name, s in settings.resolved.items() if s.origin == command_line.ORIGIN]
    foreign = [f"--{name}" for name in typed if name not in CHECK_OPTIONS]
    foreign += [flag.args[0] for flag in settings.pools[0].command_line_flags]
    if foreign:
        raise ConfigError(
            f"{foreign[0]} has no meaning for dyn check. `dyn check --help` lists its options."
        )


async def _compare(pool: Pool, display: Display, environ: Mapping[str, str]) -> Report:
    name, python = pool.backend.name, Interpreter.find(pool.settings.python)
    python.require(pool.backend, processors=True)
    automatic = StageSettings(engine=None, factory=None)
    settings = replace(pool.settings.processing, pre=automatic, post=automatic)
    comparisons = []
    with run_files(None) as files:
        async with children_of(files, display, environ) as children:
            card = await ModelSource(pool.settings, children).card()
            stages = choose_stages(card, survey(card), settings, pool.backend)
            if ours := _dyns_outcomes(stages):
                display.phase(name, Phase("running its own processors"))
                job = TrialJob(backend=name, card=stages.card, trials=[trial for trial, _ in ours])
                theirs = await children.ask(
                    name, "dyn_cli.worker.subprocesses.parity", job, Tried, python.path
                )
                display.phase(name, Phase("done"), done=True)
                pairs = zip(ours, theirs.outcomes, strict=True)
                comparisons = [Comparison(*mine, engines) for mine, engines in pairs]
    return Report(pool.settings.model, pool.backend, stages, comparisons)


def _dyns_outcomes(stages: Stages) -> list[tuple[Trial, dict[str, Any]]]:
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
    trials = prompt_trials(card) if preprocesses else []
    trials += reply_trials(card, pre) if postprocesses else []
    return [(trial, run_trial(trial, pre, post)) for trial in trials]
