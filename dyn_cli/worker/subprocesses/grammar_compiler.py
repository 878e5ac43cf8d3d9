"""A worker's helper process, which compiles each new grammar before the engine receives it.

This is a process because a thread cannot be killed at the time limit, and because a crash in a
grammar library would otherwise kill the engine too. Loading a library takes seconds, so it does
that once, and compiles each grammar in a fork.
"""

import os
import resource
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from dyn_cli.backends.common.grammars import build_grammar_vocabulary
from dyn_cli.core.errors import ErrorInfo, InvalidRequest, ServiceUnavailable
from dyn_cli.grammar.libraries import compile_grammar, load_library
from dyn_cli.ipc.control import HelperReady
from dyn_cli.ipc.helper import HelperReply
from dyn_cli.ipc.parent import ParentConnection, run_child
from dyn_cli.worker.jobs import GrammarCompilerJob, GrammarTask

_MAX_COMPILE_BYTES = 4 * 2**30
_CRASHED = InvalidRequest("it crashed the compiler, or took too much memory")


def main(job: GrammarCompilerJob, parent: ParentConnection) -> None:
    vocabulary = build_grammar_vocabulary(job.card, job.vocab_size)
    library = load_library(job.backend, vocabulary, job.max_json_whitespace)
    parent.report(HelperReady())
    pids: dict[int, int] = {}

    def report_result(task_id: int, pipe: int) -> None:
        reply = HelperReply(failure=ErrorInfo.from_error(_CRASHED))
        with os.fdopen(pipe, "rb") as output, suppress(msgspec.DecodeError):
            reply = msgspec.msgpack.decode(output.read(), type=HelperReply)
        parent.report(replace(reply, task_id=task_id))
        os.waitpid(pids.pop(task_id), 0)

    while True:
        task = parent.receive(GrammarTask)
        if task.rule is None:
            with suppress(KeyError, ProcessLookupError):
                os.kill(pids[task.id], signal.SIGKILL)
            continue
        try:
            pids[task.id], pipe = _fork(partial(compile_grammar, library, task.rule, vocabulary))
        except OSError as error:
            refused = ServiceUnavailable(f"The system refused a process: {error.strerror}.")
            parent.report(HelperReply(failure=ErrorInfo.from_error(refused), task_id=task.id))
        else:
            threading.Thread(target=report_result, args=(task.id, pipe), daemon=True).start()


def _fork(compile_rule: Callable[[], str]) -> tuple[int, int]:
    """Compile in a fork. Return its pid, and the pipe to which it writes its `HelperReply`."""
    read_end, write_end = os.pipe()
    with os.fdopen(write_end, "wb") as output:
        pid = os.fork()
        if pid:
            return pid, read_end
        try:
            _limit_memory()
            try:
                reply = HelperReply(text=compile_rule())
            except InvalidRequest as error:
                reply = HelperReply(failure=ErrorInfo.from_error(error))
            output.write(msgspec.msgpack.encode(reply))
            output.flush()
        finally:
            os._exit(0)


def _limit_memory() -> None:
    """Make a grammar that needs too much memory crash only this process, with no core dump."""
    with suppress(OSError, ValueError):  # This is not Linux, or a lower limit is already set.
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        limit = used + _MAX_COMPILE_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


if __name__ == "__main__":
    run_child(GrammarCompilerJob, main)
