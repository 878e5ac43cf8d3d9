import pytest

from dyn_cli.launcher.placement import Machine, Places, inspect_machine


def place(workers, gpus, machine, environ):
    places = Places(machine, environ)
    return [places.take(gpus, workers) for _ in range(workers)]


def test_a_gpu_is_free_again_once_its_worker_has_gone():
    places = Places(Machine(["0", "1", "2"], [0]), {})
    first, _ = places.take(2, 0), places.take(1, 0)
    assert not places.has_room(1)
    places.give_back(first)
    assert places.take(2, 0).gpus == ["0", "1"]


def test_each_worker_gets_its_own_slice_of_the_visible_gpus():
    machine = inspect_machine({"CUDA_VISIBLE_DEVICES": "7, 3,GPU-ab,0,5"})
    placements = place(2, 2, machine, {})
    assert [p.env for p in placements] == [{"CUDA_VISIBLE_DEVICES": v} for v in ("7,3", "GPU-ab,0")]
    assert not any(p.cores for p in placements)


@pytest.mark.parametrize(("listed", "gpus"), [("", []), ("-1", []), ("1,1,-1,2", ["1"])])
def test_the_variable_is_read_as_cuda_reads_it(listed, gpus):
    assert inspect_machine({"CUDA_VISIBLE_DEVICES": listed}).gpus == gpus


def test_without_the_variable_the_driver_is_asked(tmp_path):
    assert inspect_machine({"PATH": str(tmp_path)}).gpus == []
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 0; echo 1\n")
    tool.chmod(0o755)
    assert inspect_machine({"PATH": str(tmp_path)}).gpus == ["0", "1"]


@pytest.mark.parametrize(
    ("workers", "cores", "shares"),
    [(2, [0, 2, 4, 6, 8], [[0, 2], [4, 6, 8]]), (3, [0, 1], [[0], [1], [0]])],
)
def test_without_gpus_workers_share_the_cores(workers, cores, shares):
    placements = place(workers, 0, Machine([], cores), {})
    assert [p.cores for p in placements] == shares
    assert [int(p.env["OMP_NUM_THREADS"]) for p in placements] == list(map(len, shares))


def test_the_users_thread_count_stands():
    placements = place(2, 0, Machine([], range(8)), {"OMP_NUM_THREADS": "3"})
    assert {p.env["OMP_NUM_THREADS"] for p in placements} == {"3"}
