"""A worker's helper process, which compiles each new grammar before the engine receives it.

This is a process because a thread cannot be killed at the time limit, and because a crash in a
grammar library would otherwise kill the engine too.
"""

import resource
from contextlib import suppress
from pathlib import Path

from dyn_cli.backends.common.grammars import build_grammar_vocabulary
from dyn_cli.core.errors import ErrorInfo, InvalidRequest
from dyn_cli.core.grammar import GrammarRule
from dyn_cli.grammar.libraries import compile_grammar, load_library
from dyn_cli.ipc.control import HelperReady
from dyn_cli.ipc.helper import HelperReply
from dyn_cli.ipc.parent import ParentConnection, run_child
from dyn_cli.worker.jobs import GrammarCompilerJob

_MAX_COMPILE_BYTES = 4 * 2**30


def main(job: GrammarCompilerJob, parent: ParentConnection) -> None:
    vocabulary = build_grammar_vocabulary(job.card, job.vocab_size)
    library = load_library(job.backend, vocabulary, job.max_json_whitespace)
    _limit_memory()
    parent.report(HelperReady())
    while True:
        rule = parent.receive(GrammarRule)
        try:
            source = compile_grammar(library, rule, vocabulary)
        except InvalidRequest as error:
            parent.report(HelperReply(failure=ErrorInfo.from_error(error)))
        else:
            parent.report(HelperReply(text=source))


def _limit_memory() -> None:
    """Make a grammar that needs too much memory crash only this process, with no core dump."""
    with suppress(OSError, ValueError):  # This is not Linux, or a lower limit is already set.
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        limit = used + _MAX_COMPILE_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


if __name__ == "__main__":
    run_child(GrammarCompilerJob, main)
