"""How `trtllm-serve`'s flags and YAML file become the options that the engine gets."""

import pytest
from tensorrt_llm.commands.serve import FLAGS

from dyn_cli.backends.trtllm import BACKEND
from dyn_cli.backends.trtllm.settings import read_settings
from dyn_cli.config.engine_flags import remove_server_flags
from dyn_cli.config.options import is_dyn_option
from dyn_cli.config.sources import EngineFlag, normalize_flag_name
from dyn_cli.core.errors import ConfigError


@pytest.fixture
def with_yaml(tmp_path):
    def write(text):
        path = tmp_path / "options.yaml"
        path.write_text(text)
        return ["--extra_llm_api_options", str(path)]

    return write


def probe(args):
    return BACKEND.probe(args, 0)


def options(*args):
    return read_settings(args)[0].options


@pytest.mark.parametrize(
    "flag", [flag for flag in FLAGS if not is_dyn_option(normalize_flag_name(flag))]
)
def test_each_flag_of_the_engines_server_has_an_effect_a_notice_or_a_reason(
    flag, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "options.yaml").write_text("max_batch_size: 4")
    args = tuple(filter(None, (flag, FLAGS[flag])))
    try:
        kept, notices = remove_server_flags([EngineFlag(args, "test")], BACKEND)
    except ConfigError:
        with pytest.raises(ConfigError, match="dyn does not support"):  # as after `--`
            probe(args)
        return
    assert probe(args).gpus_per_worker >= 1
    assert notices or (kept and read_settings(args) != read_settings([]))


def test_nothing_is_set_that_the_user_did_not_set():
    assert options() == {}


def test_a_flag_overrides_the_yaml_and_leaves_the_rest_of_it(with_yaml):
    file = with_yaml("""
        tensor_parallel_size: 4
        enable_chunked_prefill: true
        kv_cache_config: {dtype: fp8, free_gpu_memory_fraction: 0.5}
    """)
    flags = ["--tp_size", "1", "--no-enable-chunked-prefill", "--free_gpu_memory_fraction=0.9"]
    assert options(*flags, *file) == {
        "tensor_parallel_size": 1,
        "enable_chunked_prefill": False,
        "kv_cache_config": {"dtype": "fp8", "free_gpu_memory_fraction": 0.9},
    }


@pytest.mark.parametrize(
    "args",
    [
        ["--kv_cache_dtype", "fp8"],
        ["--kv-cache-dtype=fp8"],
        ["--set", "kv_cache_config.dtype=auto", "kv_cache_config.dtype=fp8"],
        ["--set", "kv_cache_config={dtype: fp8}"],
        ["--kv-cache-config", '{"dtype": "fp8"}'],
        ["--kv-cache-config.dtype", "fp8"],
        ["--set", "kv_cache_config.dtype=auto", "--kv_cache_config.dtype=fp8"],
    ],
)
def test_every_spelling_sets_the_same_option(args):
    assert options(*args) == {"kv_cache_config": {"dtype": "fp8"}}


def test_telemetry_can_be_turned_off():
    assert options("--no-telemetry") == {"telemetry_config": {"disabled": True}}


def test_keys_without_an_effect_are_accepted(with_yaml):
    file = with_yaml("""
        backend: pytorch
        trust_remote_code: false
        lora_config:
        postprocess_tokenizer_dir: here
    """)
    arguments, (notice,) = read_settings(file)
    assert arguments.options == {}
    assert "postprocess_tokenizer_dir is not needed" in notice
    assert options(*with_yaml("")) == {}


def test_the_probe_counts_gpus_and_weights(with_yaml):
    found = probe(["--tp_size", "2", "--ep_size", "2", *with_yaml("pipeline_parallel_size: 3")])
    assert (found.gpus_per_worker, bool(found.weights)) == (6, True)
    assert probe(["--set", "load_format=dummy"]).weights == ()


def test_the_probe_leaves_checks_that_need_the_tokenizer_to_the_worker():
    assert probe(["--set", "guided_decoding_backend=xgrammar"]).gpus_per_worker == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_batch_sise: 4", "Did you mean max_batch_size"),
        ("max_batch_size: lots", "max_batch_size: Input should be"),
        ("kv_cache_config: {dtipe: fp8}", "KvCacheConfig: dtipe: Extra inputs"),
        ("cuda_graph_config: {padding: true}", "cuda_graph_config.padding: Extra inputs"),
        ("kv_cache_config: 3", "must hold keys and values"),
        ("kv_cache_config: {kv_events_config: {a: 1}}", "router needs it"),
        ("kv_cache_config: {event_buffer_max_size: 0}", "router needs it"),
        ("env_overrides: {CUDA_VISIBLE_DEVICES: '0'}", "--dyn-gpus"),
        ("trust_remote_code: true", "Pass it as --trust-remote-code"),
        ("reasoning_parser: qwen3", "Pass it as --reasoning-parser"),
        ("backend: _autodeploy", "pytorch backend"),
        ("max_beam_width: 4", "not support beam search"),
        ("num_postprocess_workers: 4", "dyn's workers do the postprocessing"),
        ("lora_config: {lora_dir: [a]}", "no flag that names adapters"),
        ("orchestrator_type: ray", "on this host"),
        ("{tensor_parallel_size: 4, gpus_per_node: 2}", "on this host"),
        ("- a list", "expected lines of"),
        ("a: [", "expected lines of"),
    ],
)
def test_bad_yaml_fails_the_probe(with_yaml, text, message):
    with pytest.raises(ConfigError, match=message):
        probe(with_yaml(text))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--tp_size", "0"], "tensor_parallel_size must be a whole number of 1 or more"),
        (["--tp_size", "2", "model"], "tensor_parallel_size must be a whole number"),
        (["--max_batch_size"], "not a switch"),
        (["--max_seq_length", "8"], "Did you mean --max-seq-len"),
        (["--kv_cache_dtype", "fp7"], "'auto', 'fp8' or 'nvfp4'"),
        (["--set", "max_batch_size"], "--set takes PATH=VALUE"),
        (["--set", "a=["], "not a YAML value"),
        (["--extra_llm_api_options", "/no/file"], "cannot read it"),
        (["--custom_module_dirs", "/no/directory"], "is not a directory"),
        (["--log_level", "loud"], "invalid choice"),
    ],
)
def test_bad_flags_fail_the_probe(args, message):
    with pytest.raises(ConfigError, match=message):
        probe(args)
