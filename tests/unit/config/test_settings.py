import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dyn_cli.config.options import OPTIONS
from dyn_cli.config.resolution import resolve_settings
from dyn_cli.core.errors import ConfigError
from dyn_cli.launcher.devices.machine import Machine
from dyn_cli.launcher.planning.dry_run import describe
from dyn_cli.launcher.planning.pools import plan_pools


def dry_run(*args, **environ):
    environ = {"DYN_BACKEND": "vllm", **environ}
    settings = resolve_settings(["--dry-run", "--json", *args], environ)
    return json.loads(describe(settings, plan_pools(settings, Machine([], [0]), environ)))


def value(report, name):
    return report["settings"][name]["value"]


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(content):
        (tmp_path / "c.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return "--config", "c.yaml"

    return write


class TestCommandLine:
    def test_engine_flags_pass_unchanged_and_in_order(self):
        theirs = ["--max_model_len=8", "-tp", "2", "--seed", "-1", "--x", "a", "b", "--y.z_z", "{}"]
        report = dry_run("m", *theirs[:3], "--dyn-workers", "3", *theirs[3:], "--port=0")
        assert report["engine_args"] == ["--model", "m", *theirs]
        assert (value(report, "dyn-workers"), value(report, "port")) == (3, 0)
        assert len(report["workers"]) == 3

    def test_everything_after_the_double_dash_is_the_engines(self):
        report = dry_run("m", "--", "--port", "1", "--dyn-workers", "--headless", "--")
        assert report["engine_args"][2:] == ["--port", "1", "--dyn-workers", "--headless", "--"]
        assert value(report, "port") == 8000

    @pytest.mark.parametrize(
        "args",
        [
            ["m"],
            ["--port", "0", "m"],
            ["--trust-remote-code", "m"],
            ["--api-key=k", "m"],
            ["--model", "m"],
            ["--model_path=m"],
        ],
    )
    def test_ways_to_name_the_model(self, args):
        assert value(dry_run(*args), "model") == "m"

    def test_only_whole_names_match(self):
        theirs = ["--model-impl", "vllm", "--portal", "1", "--dynamic-x"]
        assert dry_run("m", *theirs)["engine_args"][2:] == theirs

    def test_several_values(self):
        report = dry_run("m", "--served-model-name", "a", "b", "--served_model_name=c")
        assert value(report, "served-model-name") == ["a", "b", "c"]

    def test_the_engine_gets_the_flags_that_it_needs_too(self):
        report = dry_run("m", "--tokenizer-path", "t", "--trust-remote-code", "--host", "::1")
        assert report["engine_args"] == ["--model", "m", "--tokenizer", "t", "--trust-remote-code"]

    def test_vllms_json_spellings(self):
        report = dry_run(
            *("m", "--allowed-origins", '["https://a.test"]'),
            *("--default-chat-template-kwargs.enable_thinking", "false"),
        )
        assert value(report, "allowed-origins") == ["https://a.test"]
        assert value(report, "default-chat-template-kwargs") == {"enable_thinking": False}

    def test_keys_are_never_printed(self):
        assert "hunter2" not in json.dumps(dry_run("m", "--api-key", "hunter2"))

    @pytest.mark.parametrize(
        ("args", "message"),
        [
            (["--dyn-wrokers", "2"], "Did you mean --dyn-workers"),
            (["--dyn-workers", "two"], "--dyn-workers must be a whole number from 1 to 1024"),
            (["--dyn-workers", "0"], "whole number from 1"),
            (["--dyn-workers", "--port", "0"], "--dyn-workers needs a value"),
            (["--dyn-router", "fast"], "one of kv, round-robin"),
            (["--dyn-stall-timeout", "nan"], "number of seconds"),
            (["--port", "65536"], "from 0 to 65535"),
            (["--backend", "vlm"], "Did you mean vllm"),
            (["a", "b"], "both 'a' and 'b'"),
            (["--max-model-len", "8", "--port", "0", "m"], "MODEL goes before"),
            (["--served-model-name", "a", "org/model"], "Put MODEL first"),
            (["--api-key", ""], "--api-key is empty"),
            (["--ssl-keyfile", "k"], "only with --ssl-certfile"),
            (["--dyn-ray"], "needs a value"),
            (["--dyn-kv-host-size", "32"], "must be a size with its unit"),
            (["--dyn-kv-host-size=-1G"], "must be a size with its unit"),
            (["--dyn-kv-disk-size", "1G"], "Add --dyn-kv-disk-dir"),
            (["--dyn-kv-disk-dir", "kv"], "needs --dyn-kv-disk-size"),
            (["--dyn-kv-disk-dir=kv", "--dyn-kv-disk-size=1G", "--dyn-kv-host-size=0"], "be 0"),
            (["--dyn-name", "../up"], "must be a letter or digit"),
            (["-asc", "2", "--dyn-frontends", "3"], "They set the same thing"),
            (["--fingerprint-value", "a"], "work only together"),
            (["--ssl-certfile", "a", "--ssl-cert-reqs", "2"], "only with --ssl-ca-certs"),
            (["--ssl-certfile", "a", "--uds", "b"], "TLS only on a port"),
            (["--dyn-gpus", "0", "--dyn-ray", "auto"], "Ray chooses"),
            (["--reasoning-effort-map", '{"low": 1}'], "strings to strings"),
            (["--headless"], "does not support --headless"),
            (["-n", "2"], "does not support --nnodes"),
            (["--served-model-name", "\udcff"], "UTF-8"),
        ],
    )
    def test_refusals(self, args, message):
        with pytest.raises(ConfigError, match=message):
            dry_run(*args)

    def test_needless_server_flags_get_a_notice_and_stay_away_from_the_engine(self):
        args = ["m", "--backend", "vllm", "--nnodes", "1", "--uvicorn-log-level", "info"]
        (pool,) = plan_pools(resolve_settings(args, {}), Machine([], [0]), {})
        assert pool.user_args == []
        assert [notice.split()[0] for notice in pool.notices] == ["--nnodes", "--uvicorn-log-level"]

    words = st.sampled_from([f"--{name}" for name in OPTIONS if name != "config"]) | st.text()

    @given(st.lists(words | st.sampled_from(["--", "1", "--x.y", "--no-json", "[1]"]), max_size=6))
    def test_any_arguments_give_settings_or_a_config_error(self, args):
        try:
            assert resolve_settings(args, {}).pools
        except ConfigError as error:
            assert str(error)  # noqa: PT017


class TestEngineSpellings:
    @pytest.mark.parametrize(
        ("args", "frontends"),
        [
            (["--api-server-count=3"], 3),
            (["--tokenizer-worker-num", "2"], 2),
            (["--dyn-frontends", "4", "--api-server-count", "1"], 4),
        ],
    )
    def test_api_server_count_is_dyn_frontends(self, args, frontends):
        assert resolve_settings(args, {}).frontends == frontends

    def test_a_pool_or_a_worker_may_restate_a_frontend_flags_default(self, config):
        text = "dyn-frontends: 2\npools:\n- {api-server-count: 1, response-role: assistant}"
        assert resolve_settings(config(text), {}).frontends == 2
        with pytest.raises(ConfigError, match="Move it to the top"):
            resolve_settings(config("pools:\n- api-server-count: 2"), {})
        worker = ["--dyn-discovery", "etcd://h/n", "--api-server-count", "1"]
        assert resolve_settings(worker, {}, "worker").pools

    def test_vllms_key_counts_only_without_another(self):
        environ = {"VLLM_API_KEY": "theirs"}
        assert resolve_settings([], environ).http.api_keys == ("theirs",)
        assert resolve_settings(["--api-key", "ours"], environ).http.api_keys == ("ours",)
        assert resolve_settings([], {"VLLM_API_KEY": ""}).http.api_keys == ()
        assert "theirs" not in json.dumps(dry_run(**environ))

    def test_a_port_overrides_the_socket_of_a_weaker_source(self, config):
        file = config("uds: /run/a.sock\nport: 1")
        assert resolve_settings(file, {}).http.uds == "/run/a.sock"
        assert resolve_settings([*file, "--port", "0"], {}).http.uds is None

    def test_sglangs_openai_defaults_are_the_neutral_ones(self):
        (pool,) = resolve_settings(["--sampling-defaults", "openai"], {}).pools
        assert pool.generation_config == "vllm"


class TestPrecedence:
    def test_flags_beat_variables_beat_the_file_beats_defaults(self, config):
        file = config("port: 1\nhost: filehost\ndyn-workers: 1\n")
        report = dry_run(*file, "--port", "3", DYN_HTTP_PORT="2", DYN_WORKERS="2")
        assert [report["settings"][n] for n in ("port", "dyn-workers", "host", "dyn-router")] == [
            {"value": 3, "origin": "command line"},
            {"value": 2, "origin": "DYN_WORKERS"},
            {"value": "filehost", "origin": "c.yaml:2"},
            {"value": "kv", "origin": "default"},
        ]

    def test_foreign_and_empty_variables_change_nothing(self):
        assert dry_run(DYN_PORT="tcp://x:1", DYN_WHAT="1", DYN_WORKERS="") == dry_run()

    def test_a_bad_variable_is_named(self):
        with pytest.raises(ConfigError, match="DYN_WORKERS"):
            dry_run(DYN_WORKERS="many")

    def test_an_empty_key_variable_does_not_turn_protection_off(self):
        with pytest.raises(ConfigError, match="DYN_API_KEY"):
            dry_run(DYN_API_KEY="")

    @pytest.mark.parametrize("flag", ["--tensor-parallel-size", "--tensor_parallel_size", "-tp"])
    def test_an_engine_flag_beats_the_file_and_nothing_else_is_forwarded(self, config, flag):
        report = dry_run("m", *config("tensor-parallel-size: 1"), flag, "2")
        assert report["engine_args"] == ["--model", "m", flag, "2"]
        assert report["engine_flags"] == [{"args": [flag, "2"], "origin": "command line"}]

    def test_a_negation_beats_the_file(self, config):
        report = dry_run("m", *config("enforce-eager: true"), "--no-enforce-eager")
        assert report["engine_args"][2:] == ["--no-enforce-eager"]

    def test_a_dotted_flag_changes_one_key_of_the_files_map(self, config):
        file = config("compilation-config: {mode: 1, pass_config: {a: true, b: 2}}")
        assert dry_run("m", *file, "-cc.pass_config.b=3")["engine_args"][2:] == [
            *("--compilation-config.mode", "1"),
            *("--compilation-config.pass_config.a", "true"),
            "-cc.pass_config.b=3",
        ]


class TestYaml:
    PLAIN = "model: m\ndyn-workers: 2\nmax-model-len: 2048\nenforce-eager: true\n"

    @pytest.mark.parametrize(
        "content",
        [
            "\ufeff" + PLAIN,
            PLAIN.replace("\n", "\r\n"),
            PLAIN.encode("utf-16"),
            PLAIN.replace(" ", "\xa0"),
            PLAIN.replace("-", "_"),
            PLAIN.replace(": 2\n", ': "2"\n').replace("2048", "'2048'").replace("true", '"True"'),
            PLAIN.replace("true", "yes"),
            f"---\n# café\n{PLAIN}...\n---\n",
            PLAIN + "revision:\nseed: ~\nquantization: ''\nserved-model-name: []\n",
            PLAIN.replace("max-model", "--max-model"),
            "<<: {model: m, dyn-workers: 5}\n" + PLAIN.partition("\n")[2],
        ],
    )
    def test_as_people_save_it(self, config, content):
        report = dry_run(*config(content))
        assert report["engine_args"] == [
            "--model",
            "m",
            "--max-model-len",
            "2048",
            "--enforce-eager",
        ]
        assert value(report, "dyn-workers") == 2

    def test_false_and_lists_survive(self, config):
        file = config("enable-prefix-caching: false\nserved-model-name: [red, blue]\nsizes: [1, 2]")
        report = dry_run("m", *file)
        assert report["engine_args"][2:] == ["--no-enable-prefix-caching", "--sizes", "1", "2"]
        assert value(report, "served-model-name") == ["red", "blue"]

    def test_a_map_becomes_json(self, config):
        report = dry_run("m", *config("hf-overrides:\n  rope: {eps: 1e-5, on: null}\n  n: é"))
        assert json.loads(report["engine_args"][3]) == {"rope": {"eps": 1e-5, "on": None}, "n": "é"}

    def test_values_keep_their_spelling(self, config):
        report = dry_run(*config("revision: 0123456\nserved-model-name: 1.10\nx: 12e3\ny: -z"))
        assert (value(report, "revision"), value(report, "served-model-name")) == (
            "0123456",
            ["1.10"],
        )
        assert report["engine_args"][2:] == ["--x", "12e3", "--y=-z"]

    def test_an_empty_file_sets_nothing(self, config):
        assert dry_run(*config("# later\n"))["engine_flags"] == []

    @pytest.mark.parametrize(
        ("content", "message"),
        [
            ("a: 1\nb: [1,\nc: 2: 3", r"c.yaml:3: broken YAML"),
            ("a:\n\tb: 1", r"c.yaml:2: .*spaces in place of tabs"),
            ("a-b: 1\na_b: 2", r"c.yaml:2: a-b is already set at c.yaml:1"),
            ("model: a\nmodel-path: b", r"c.yaml:2: .* already set"),
            ("- a\n- b", r"c.yaml:1: expected lines of"),
            ("a: 1\n---\nb: 2", r"c.yaml:3: a second document"),
            ("port: 0\ndyn-worker: 2", r"c.yaml:2: .*Did you mean --dyn-workers"),
            ("dyn-workers: [1, 2]", r"c.yaml:1: --dyn-workers takes one value"),
            ("api-key: false", r"c.yaml:1: api-key takes KEY"),
            ("a: !!python/name:os.system ''", r"c.yaml:1: the tag"),
            ("a: &x [*x]", r"c.yaml"),
            ("max model len: 1", r"c.yaml:1: a key must be"),
            ("a: 1\n# café".encode("latin-1"), r"c.yaml:2: this is not UTF-8"),
            ("a: 1\nb: \0", r"c.yaml:2: a control character"),
        ],
    )
    def test_errors_name_the_file_and_line(self, config, content, message):
        with pytest.raises(ConfigError, match=message):
            dry_run(*config(content))

    def test_a_missing_file(self):
        with pytest.raises(ConfigError, match=r"cannot read nowhere\.yaml"):
            dry_run("--config", "nowhere.yaml")


@pytest.mark.parametrize(
    ("text", "size"),
    [("512MiB", 2**29), ("8G", 2**33), ("1.5 gi", 3 * 2**29), ("2GB", 2 * 10**9), ("100B", 100)],
)
def test_sizes(text, size):
    assert resolve_settings(["--dyn-kv-host-size", text], {}).tiers.host.bytes == size


def test_a_size_of_0_turns_a_tier_off():
    variables = {"DYN_KV_DISK_SIZE": "1G", "DYN_KV_DISK_BLOCKS": "9", "DYN_KV_DISK_DIR": "kv"}
    assert resolve_settings([], variables).tiers.host.bytes == 4 * 2**30
    assert resolve_settings(["--dyn-kv-disk-size", "0"], variables).tiers is None
