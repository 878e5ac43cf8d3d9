"""The default number of threads, on a made-up machine with four cores of two CPUs each."""

import pytest

from dyn_cli.backends.llamacpp.threads import count_default_threads


@pytest.mark.parametrize(
    ("cpus", "environ", "cpu_max", "expected"),
    [
        (range(8), {}, "max 100000\n", 4),
        ([0, 1, 4], {}, "max 100000\n", 2),
        (range(8), {"OMP_NUM_THREADS": "3"}, "max 100000\n", 3),
        (range(8), {"OMP_NUM_THREADS": "8"}, "250000 100000\n", 2),
        (range(8), {}, "50000 100000\n", 1),
    ],
)
def test_threads_never_outnumber_the_cores_that_can_run_them(
    tmp_path, monkeypatch, cpus, environ, cpu_max, expected
):
    files = {"fs/cgroup/cpu.max": cpu_max} | {
        f"devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}\n"
        for n in range(8)
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(cpus))
    assert count_default_threads(environ, tmp_path) == expected


def test_without_sysfs_each_cpu_counts_as_a_core(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2})
    assert count_default_threads({}, tmp_path) == 3
