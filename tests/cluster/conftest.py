"""Runs each test file of this directory in a network namespace that has only loopback.

Real etcd and real Ray listen on fixed ports, and Ray contacts cloud metadata services, so they must
not see the machine's network. A process cannot enter such a namespace and leave it again without
privileges. So the outer pytest starts one inner pytest for each file, inside a namespace, and each
outer test waits for the result of its inner namesake. Module-scoped fixtures still start only once.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack

import pytest

from tests.support.engines import loopback_only
from tests.support.models import model_dir
from tests.support.network import require

RESULTS_FD = "DYN_TEST_RESULTS_FD"
IS_INNER_RUN = RESULTS_FD in os.environ


class InnerRun:
    """The pytest process that runs the selected tests of one file inside a namespace."""

    def __init__(self, config, path, names):
        prefix = loopback_only()
        require(prefix, "network namespaces")
        model_dir()  # the inner run could not download it
        self._last_name = names[-1]
        self._outcomes = {}
        self._resources = ExitStack()
        config.add_cleanup(self._resources.close)
        self._output = self._resources.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        read_fd, write_fd = os.pipe()
        self._results = self._resources.enter_context(os.fdopen(read_fd))
        command = [*prefix, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
        self._process = subprocess.Popen(
            [*command, *(f"{path}::{name}" for name in names)],
            cwd=config.rootpath,
            env=os.environ | {RESULTS_FD: str(write_fd)},
            pass_fds=[write_fd],
            stdout=self._output,
            stderr=self._output,
        )
        os.close(write_fd)
        self._resources.enter_context(self._process)
        self._resources.callback(self._process.terminate)  # it then tears its fixtures down

    def wait_for(self, name):
        """Return a test's reports for setup, call and teardown, as they were recorded."""
        reports = self._outcomes.setdefault(name, [])
        while not any(report["when"] == "teardown" for report in reports):
            line = self._results.readline()
            if not line:
                self._output.seek(0)
                pytest.fail(f"The inner pytest ended early:\n{self._output.read()}", pytrace=False)
            report = json.loads(line)
            self._outcomes.setdefault(report["name"], []).append(report)
        if name == self._last_name:
            self._process.wait()
        return reports


class IsolatedTest(pytest.Item):
    """A stand-in that passes, fails or skips as its namesake in the inner run does."""

    def runtest(self):
        runs = self.config.stash.setdefault(INNER_RUNS, {})
        if self.path not in runs:
            names = [item.name for item in self.session.items if item.path == self.path]
            runs[self.path] = InnerRun(self.config, self.path, names)
        for report in runs[self.path].wait_for(self.name):
            if report["outcome"] == "failed":
                pytest.fail(report["text"], pytrace=False)
            if report["outcome"] == "skipped":
                pytest.skip(report["text"])

    def reportinfo(self):
        return self.path, 0, self.name


INNER_RUNS = pytest.StashKey[dict]()


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector):
    items = yield
    if IS_INNER_RUN or not isinstance(items, list):
        return items
    return [IsolatedTest.from_parent(collector, name=item.name) for item in items]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if IS_INNER_RUN:
        text = report.longrepr[2] if report.skipped else report.longreprtext
        if report.failed:
            text += f"\n{report.capstdout}"
        entry = {"name": item.name, "when": report.when, "outcome": report.outcome, "text": text}
        with os.fdopen(int(os.environ[RESULTS_FD]), "w", closefd=False) as results:
            print(json.dumps(entry), file=results)
    return report
