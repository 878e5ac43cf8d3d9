import pytest

from dyn_cli.config.resolution import resolve_settings
from dyn_cli.core.backend import Probe
from dyn_cli.core.errors import ConfigError
from dyn_cli.launcher.devices.allocator import DeviceAllocator
from dyn_cli.launcher.devices.gpu_request import GpuRequest, resolve_gpu_request
from dyn_cli.launcher.devices.machine import Machine, inspect_machine

FOUR_GPUS = Machine(["4", "5", "6", "7"], [0])


def place_workers(workers, gpus, machine, environ):
    allocator, request = DeviceAllocator(machine, environ), GpuRequest("default", gpus)
    return [allocator.allocate(request, {request: workers}) for _ in range(workers)]


def make_request(listed, count=1, fraction=None, **probed):
    (pool,) = resolve_settings(["--dyn-gpus", listed] if listed else [], {}).pools
    probe = Probe(
        gpus_per_worker=count, gpu_memory_fraction=fraction, gpu_memory_flag="--mem", **probed
    )
    return resolve_gpu_request(pool, probe, FOUR_GPUS)


def allocate_gpus(demand):
    allocator = DeviceAllocator(FOUR_GPUS, {})
    allocator.check(demand)
    requests = [request for request, workers in demand.items() for _ in range(workers)]
    return [",".join(allocator.allocate(request, demand).gpus) for request in requests]


def install_tool(directory, name, output):
    tool = directory / name
    tool.write_text(f"#!/bin/sh\necho '{output}'\n")
    tool.chmod(0o755)


def test_a_gpu_is_free_again_once_its_worker_has_gone():
    allocator = DeviceAllocator(Machine(["0", "1", "2"], [0]), {})
    two, one = GpuRequest("a", 2), GpuRequest("b", 1)
    first, _ = allocator.allocate(two, {}), allocator.allocate(one, {})
    assert not allocator.has_room(one, {})
    allocator.release(first)
    assert allocator.allocate(two, {}).gpus == ["0", "1"]


def test_each_worker_gets_its_own_slice_of_the_visible_gpus():
    machine = inspect_machine({"CUDA_VISIBLE_DEVICES": "7, 3,GPU-ab,0,5"})
    placements = place_workers(2, 2, machine, {})
    assert [p.env for p in placements] == [{"CUDA_VISIBLE_DEVICES": v} for v in ("7,3", "GPU-ab,0")]
    assert not any(p.cores for p in placements)


@pytest.mark.parametrize(("listed", "gpus"), [("", []), ("-1", []), ("1,1,-1,2", ["1"])])
def test_cuda_visible_devices_is_read_as_cuda_reads_it(listed, gpus):
    assert inspect_machine({"CUDA_VISIBLE_DEVICES": listed}).gpus == gpus


def test_without_cuda_visible_devices_the_driver_is_asked(tmp_path):
    assert inspect_machine({"PATH": str(tmp_path)}).gpus == []
    install_tool(tmp_path, "nvidia-smi", "0\n1")
    assert inspect_machine({"PATH": str(tmp_path)}).gpus == ["0", "1"]


@pytest.mark.parametrize(
    ("given", "second_worker"),
    [
        ({}, {"HIP": "1", "CUDA": "1"}),
        ({"HIP": "2,3"}, {"HIP": "3", "CUDA": "3"}),
        ({"HIP": "0,1", "CUDA": "0,1"}, {"HIP": "1", "CUDA": "1"}),
        ({"ROCR": "4,6"}, {"ROCR": "6", "HIP": "0", "CUDA": "0"}),
        ({"ROCR": "4,6,7", "HIP": "0,2"}, {"HIP": "2", "CUDA": "2"}),
        ({"ROCR": "4,6", "CUDA": "0,1"}, {"CUDA": "1"}),
    ],
    ids=str,
)
def test_amd_gpus_are_found_and_their_environment_variables_agree(tmp_path, given, second_worker):
    def spelled_out(variables):
        return {f"{name}_VISIBLE_DEVICES": value for name, value in variables.items()}

    install_tool(tmp_path, "amd-smi", '[{"gpu": 0, "bdf": "a"}, {"gpu": 1, "bdf": "b"}]')
    machine = inspect_machine(spelled_out(given) | {"PATH": str(tmp_path)})
    assert place_workers(2, 1, machine, {})[1].env == spelled_out(second_worker)


def test_hip_visible_devices_does_not_choose_among_nvidia_gpus(tmp_path):
    install_tool(tmp_path, "nvidia-smi", "0\n1")
    environ = {"PATH": str(tmp_path), "HIP_VISIBLE_DEVICES": "0", "CUDA_VISIBLE_DEVICES": "1"}
    assert inspect_machine(environ).gpus == ["1"]


@pytest.mark.parametrize(
    ("listed", "count", "workers", "expected"),
    [
        ("5", 1, 2, ["5", "5"]),
        ("5,5", 1, 2, ["5", "5"]),
        ("7,4", 1, 3, ["7", "4", "7"]),
        ("4,4,5", 1, 3, ["4", "5", "4"]),
        ("4,5,6,7", 2, 3, ["4,5", "6,7", "4,5"]),
        ("6,7", 1, 1, ["6"]),
    ],
)
def test_workers_take_turns_over_the_named_gpus(listed, count, workers, expected):
    assert allocate_gpus({make_request(listed, count, 0.4): workers}) == expected


def test_a_pool_that_names_no_gpus_keeps_off_the_named_ones():
    demand = {make_request(None): 2, make_request("4", 1, 0.3): 1, make_request("4,6", 2, 0.7): 1}
    assert allocate_gpus(demand) == ["5", "7", "4", "4,6"]
    with pytest.raises(ConfigError, match=r"3 needed .* 4 visible, of which other pools name 2"):
        allocate_gpus(demand | {make_request(None): 1})


@pytest.mark.parametrize(("first", "second"), [(1, 1), (0.6, 0.5), (1, None)])
def test_memory_settings_that_cannot_fit_name_the_flag(first, second):
    with pytest.raises(ConfigError, match=r"2 workers share GPU 4.*Set --mem .* to 0\.45"):
        allocate_gpus({make_request("4", 1, first): 1, make_request("4", 1, second): 1})


@pytest.mark.parametrize(("fraction", "has_room"), [(0.3, True), (0.45, False), (None, False)])
def test_a_spare_worker_starts_on_a_shared_gpu_only_if_it_is_known_to_fit(fraction, has_room):
    allocator = DeviceAllocator(FOUR_GPUS, {})
    old, new = make_request("4", 1, fraction), make_request("4", 1, fraction)
    first, _ = (allocator.allocate(old, {old: 2}) for _ in range(2))
    assert allocator.has_room(new, {new: 2}) == has_room
    allocator.release(first)
    assert allocator.has_room(new, {new: 2})


def test_an_engines_own_device_flag_counts_within_the_visible_gpus():
    request = make_request(None, 2, devices=(1, 3), devices_flag="--device-ids")
    assert allocate_gpus({request: 1}) == ["5,7"]
    assert make_request(None, devices=(1, 2, 3)).groups == [["5"]]  # for its one worker


@pytest.mark.parametrize(
    ("listed", "probed", "message"),
    [
        ("0", {}, "names GPU 0, but the visible GPUs are: 4, 5, 6, 7"),
        ("4", {"count": 2}, "each worker needs 2 different GPUs"),
        ("4,4", {"count": 2}, "each worker needs 2 different GPUs"),
        ("4", {"count": 0}, "uses no GPU"),
        ("cuda:0", {}, "must list GPUs by index or UUID"),
        ("4", {"devices": (0,), "devices_flag": "--ids"}, "--dyn-gpus and --ids both choose"),
        (None, {"devices": (4,), "devices_flag": "--ids"}, "--ids asks for device 4"),
    ],
)
def test_a_bad_gpu_list_is_rejected(listed, probed, message):
    with pytest.raises(ConfigError, match=message):
        make_request(listed, **probed)


@pytest.mark.parametrize("written", ["4,5", "[4, 5]", "4, 5", '"4 5"', "4;5", "\n- 4\n- '05'"])
def test_a_yaml_file_may_list_gpus_in_any_usual_way(tmp_path, written):
    config = tmp_path / "c.yaml"
    config.write_text(f"dyn-gpus: {written}\n")
    assert resolve_settings(["--config", str(config)], {}).pools[0].gpus == ("4", "5")


@pytest.mark.parametrize(
    ("workers", "cores", "shares"),
    [(2, [0, 2, 4, 6, 8], [[0, 2], [4, 6, 8]]), (3, [0, 1], [[0], [1], [0]])],
)
def test_without_gpus_workers_share_the_cores(workers, cores, shares):
    placements = place_workers(workers, 0, Machine([], cores), {})
    assert [p.cores for p in placements] == shares
    assert [int(p.env["OMP_NUM_THREADS"]) for p in placements] == list(map(len, shares))


def test_the_users_thread_count_is_kept():
    placements = place_workers(2, 0, Machine([], range(8)), {"OMP_NUM_THREADS": "3"})
    assert {p.env["OMP_NUM_THREADS"] for p in placements} == {"3"}


def test_a_pool_with_a_choice_of_gpus_leaves_room_for_one_without():
    assert allocate_gpus({make_request("4,5", 1, 0.6): 1, make_request("4", 1, 0.6): 1}) == [
        "5",
        "4",
    ]


def test_new_workers_are_checked_against_where_the_running_ones_are():
    allocator = DeviceAllocator(FOUR_GPUS, {})
    roaming, fixed = make_request("4,5", 1, 0.6), make_request("4", 1, 0.6)
    assert allocator.allocate(roaming, {roaming: 1}).gpus == ("4",)
    with pytest.raises(ConfigError, match="2 workers share GPU 4"):
        allocator.check({roaming: 1, fixed: 1})


def test_a_reload_keeps_pools_apart_and_uses_a_spare_gpu_only_if_no_other_pool_is_there():
    allocator = DeviceAllocator(FOUR_GPUS, {})
    old, new = (
        [make_request("4", 1, 0.3), make_request("4,5", 1, 0.6), make_request("6,7", 1, 0.9)]
        for _ in range(2)
    )
    assert [allocator.allocate(r, dict.fromkeys(old, 1)).gpus for r in old] == [
        ("4",),
        ("5",),
        ("6",),
    ]
    demand = dict.fromkeys(new, 1)
    assert [allocator.list_usable_gpus(r, demand) for r in new] == [{"4"}, {"5"}, {"7"}]
    assert [allocator.has_room(r, demand) for r in new] == [True, False, True]


def test_gpus_from_nvidia_smi_keep_its_order_unless_the_user_has_chosen_one(tmp_path):
    install_tool(tmp_path, "nvidia-smi", "0\n1")
    for given, order in (({}, "PCI_BUS_ID"), ({"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}, None)):
        machine = inspect_machine({"PATH": str(tmp_path), **given})
        assert machine.build_environment(["1"]).get("CUDA_DEVICE_ORDER") == order


def test_a_prediction_allocates_nothing_and_evicts_only_without_room():
    allocator = DeviceAllocator(Machine(["0", "1"], [0]), {})
    pinned, swapped, wanted = (GpuRequest(name, 1) for name in "abc")
    first = allocator.allocate(pinned, {})
    assert allocator.predict(wanted, {}, [first]).gpus == ["1"]
    second = allocator.allocate(swapped, {})
    assert allocator.predict(wanted, {}, [second]).gpus == ["1"]
    assert not allocator.has_room(wanted, {})


def test_the_engines_device_flag_covers_both_roles_of_a_split():
    pools = resolve_settings(["--dyn-prefill-workers", "1"], {}).pools
    probe = Probe(gpus_per_worker=1, gpu_memory_fraction=1, devices=(2, 3))
    demand = {resolve_gpu_request(pool, probe, FOUR_GPUS): 1 for pool in pools}
    assert allocate_gpus(demand) == ["6", "7"]
