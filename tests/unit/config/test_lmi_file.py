"""Reading an LMI `serving.properties`, up to the arguments that the engine receives."""

import pytest

from dyn_cli.config.resolution import resolve_settings
from dyn_cli.core.errors import ConfigError
from dyn_cli.launcher.devices.machine import Machine
from dyn_cli.launcher.planning.pools import plan_pools
from tests.support.engines import ROOT


@pytest.fixture
def read(tmp_path):
    def read(text, *args, gpus=0):
        file = tmp_path / "serving.properties"
        file.write_bytes(text.encode())
        settings = resolve_settings(["--config", str(file), *args], {})
        (pool,) = plan_pools(settings, Machine([str(n) for n in range(gpus)], [0]), {})
        return settings, pool

    return read


def test_a_file_from_an_lmi_container_gives_options_and_engine_flags(read):
    settings, pool = read(
        "\ufeff# Comment\r\n! Another\r\nengine = MPI\r\noption.model_id: org/model \r\n"
        "option.rolling_batch=lmi-dist\noption.tensor_parallel_degree=2\noption.dtype=bf16\n"
        "option.quantize awq\noption.max_rolling_batch_size=64\n"
        "option.enable_prefix_caching=false\n"
        'option.speculative_config={"method": \\\n    "ngram"}\noption.trust_remote_code=True\n'
        "option.tool_call_parser=hermes\noption.output_formatter=sse\ngpu.maxWorkers=2\n"
        "option.revision=\njob_queue_size=100\noption.served_model_name=caf\\u00e9",
        *("--max-num-seqs", "8"),
    )
    assert (pool.backend.name, pool.settings.model, pool.settings.names) == (
        "vllm",
        "org/model",
        ("café",),
    )
    assert pool.user_args == [
        *("--tensor-parallel-size", "2", "--dtype", "bfloat16", "--quantization", "awq"),
        *("--no-enable-prefix-caching", "--speculative-config", '{"method": "ngram"}'),
        *("--max-num-seqs", "8"),
    ]
    assert (pool.settings.trust_remote_code, pool.settings.workers) == (True, (2, 2))
    assert (pool.settings.processing.tool_parser, settings.api.lmi_formatter) == (
        "hermes",
        "sse",
    )
    assert [n.partition(": ")[2].split()[0] for n in pool.notices] == ["lmi-dist", "job_queue_size"]


@pytest.mark.parametrize(("gpus", "args"), [(0, []), (2, []), (8, ["--tensor-parallel-size", "4"])])
def test_max_is_each_workers_share_of_the_gpus(read, gpus, args):
    text = "option.rolling_batch=vllm\noption.tensor_parallel_degree=max"
    assert read(text, "--dyn-workers", "2", gpus=gpus)[1].user_args == args


def test_flags_follow_the_backend_and_the_model_defaults_to_the_files_directory(read, tmp_path):
    _, pool = read("option.entryPoint=djl_python.tensorrt_llm\noption.max_rolling_batch_size=4")
    assert (pool.backend.name, pool.user_args) == ("trtllm", ["--max-batch-size", "4"])
    assert pool.settings.model == str(tmp_path)


def test_model_on_the_command_line_replaces_one_on_s3(read):
    text = "option.rolling_batch=vllm\noption.model_id=s3://bucket/m"
    assert read(text, "org/model")[1].settings.model == "org/model"
    with pytest.raises(ConfigError, match=r"properties:2: .*S3"):
        read(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("option.rolling_batch=neuron", ":1: dyn does not support option.rolling_batch=neuron"),
        ("\noption.entryPoint=model.py", ":2: dyn does not support option.entryPoint"),
        ("option.task=fill-mask", "text-generation"),
        ("max_model_len=8", "put `option.` before it"),
        ("option.dtype=fp16\noption.dtype=bf16", "already set at .*:1"),
        ("option.a=1,\\\r\n  2\r\n# b\rtask=x", ":4: dyn does not support 'task'"),
        ("minWorkers=1\nmaxWorkers=many", "whole number"),
    ],
)
def test_errors_name_their_line(read, text, message):
    with pytest.raises(ConfigError, match=message):
        read(text)


def test_the_example_file_leaves_the_backend_open():
    settings = resolve_settings(["--config", str(ROOT / "configs/serving.properties")], {})
    assert settings.pools[0].backend is None


def test_max_workers_overrides_min_workers_in_any_order(read):
    assert read("option.rolling_batch=sim\nmaxWorkers=4\nminWorkers=1")[1].settings.workers == (
        4,
        4,
    )


def test_files_that_lmi_would_use_are_reported(read, tmp_path):
    (tmp_path / "requirements.txt").touch()
    assert "does not read requirements.txt" in read("option.rolling_batch=sim")[1].notices[0]
    (tmp_path / "model.py").touch()
    with pytest.raises(ConfigError, match="runs no custom handlers"):
        read("option.rolling_batch=sim")


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("option.x\xa0=\xa0a\xa0", "a"),
        ("option.x=a,\\  \n  b", "a,b"),
        (r"option.x=C:\users\\ui", r"C:users\ui"),
        (r"option.x=\ud83d\ude00\ud83d", "\U0001f600\ufffd"),
    ],
)
def test_stray_whitespace_and_invalid_escapes_are_tolerated(read, line, value):
    assert read(f"option.rolling_batch=sim\n{line}")[1].user_args == ["--x", value]
