"""What only SGLang has. test_real_engines.py has the rest."""

import psutil
import pytest

from dyn_cli.backends.sglang.flags import ALIASES, SERVER_FLAGS
from dyn_cli.config.options import is_dyn_option
from tests.support.engines import ROOT, SGLANG
from tests.support.models import model_dir
from tests.support.server import HELLO, is_running

pytestmark = pytest.mark.slow

# In SGLang's group for serving, yet they act below its HTTP server, and so under dyn too.
PLAIN_ENGINE_FLAGS = """tokenizer-backend detokenizer-worker-num skip-tokenizer-init stream-interval
batch-notify-size enable-dynamic-batch-tokenizer enable-tokenizer-batch-encode
dynamic-batch-tokenizer-batch-size dynamic-batch-tokenizer-batch-timeout
disable-tokenizer-batch-decode skip-server-warmup constrained-json-disable-any-whitespace
constrained-json-max-whitespace-cnt"""


@pytest.mark.engine
class TestTheExampleConfig:
    @pytest.fixture(scope="class")
    @staticmethod
    def server():
        model_dir(weights=True)
        with SGLANG.serve("--config", ROOT / "configs/sglang.yaml", "--dyn-workers", 1) as server:
            yield server.ready()
            processes = server.descendants()
            assert server.stop() == 0, server.log
            assert not any(map(is_running, processes))

    def test_the_flags_reached_the_engine_and_the_context_leaves_it_room(self, server):
        (engine,) = (worker["engine"] for worker in server.workers())
        assert (engine["block_size"], engine["context_length"]) == (32, 2048 - 65)

    def test_only_dyn_listens_on_a_port_that_others_could_reach(self, server):
        sockets = [s for process in server.descendants() for s in process.net_connections()]
        listening = {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN}
        assert listening == {"127.0.0.1"}

    def test_a_chat_without_a_limit_runs_past_sglangs_default(self, server):
        with server.stream(HELLO, after=135, ignore_eos=True, return_token_ids=True) as events:
            assert next(events)["choices"][0]["finish_reason"] is None
        server.wait_until_idle()

    @pytest.mark.parametrize("fields", [{"priority": 1}, {"repetition_penalty": 3}], ids=str)
    def test_what_it_cannot_do_is_refused_by_field_and_backend(self, server, fields):
        error = server.complete("a", stream=True, **fields).json()["error"]
        assert (error["param"], "sglang" in error["message"]) == (*fields, True)

    def test_a_clients_request_id_need_not_be_unique(self, server):
        headers, body = {"x-request-id": "same"}, {"prompt": "a", "ignore_eos": True}
        long = body | {"stream": True, "max_tokens": 500}
        with server.http.stream("POST", "/v1/completions", json=long, headers=headers):
            assert server.http.post("/v1/completions", json=body, headers=headers).is_success


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--context-lenght", "8"], "Did you mean --context-length?"),
        (["--disaggregation-mode", "prefill"], "does not support --disaggregation-mode"),
        (["--nnode", "2"], "does not support --nnodes"),
    ],
)
def test_bad_flags_fail_before_any_worker_starts(model, flags, message):
    result = SGLANG.run_dyn("serve", model, "--port", 0, *flags)
    assert result.returncode == 2
    assert message in result.stderr.splitlines()[-1]
    assert "[worker-0]" not in result.stderr


@pytest.mark.engine
def test_a_failure_in_the_scheduler_is_the_cause_of_the_failed_launch():
    flags = ("--port", 0, *SGLANG.flags, "--lora-paths", "gone=/no/such/adapter")
    result = SGLANG.run_dyn("serve", model_dir(weights=True), *flags)
    headline = next(line for line in result.stderr.splitlines() if line.startswith("dyn: error"))
    assert "/no/such/adapter" in headline


def test_every_server_flag_is_sorted_and_every_alias_is_known():
    facts = SGLANG.evaluate("""
import argparse
from sglang.srt.arg_groups.fields.serving import Serving
from sglang.srt.server_args import ServerArgs
ServerArgs.add_cli_args(parser := argparse.ArgumentParser(add_help=False))
spellings = {}
for action in parser._actions:
    spellings.setdefault(action.dest, []).extend(flag[2:] for flag in action.option_strings)
serving = [spellings[name][0] for name in Serving.__annotations__ if name in spellings]
print(json.dumps({"serving": serving, "spellings": list(spellings.values())}))""")
    unsorted = {
        flag for flag in facts["serving"] if not (flag in SERVER_FLAGS or is_dyn_option(flag))
    }
    assert unsorted == set(PLAIN_ENGINE_FLAGS.split())
    assert SERVER_FLAGS.keys() <= {first for first, *_ in facts["spellings"]}
    aliases = {other: first for first, *others in facts["spellings"] for other in others}
    known = {
        a: name for a, name in aliases.items() if not (a.startswith("no-") or is_dyn_option(a))
    }
    assert known | {"tp": "tp-size", "dp": "dp-size"} == ALIASES  # two common abbreviations


def test_sglangs_own_record_of_speculation_becomes_dyns():
    """SGLang has no kernels to speculate with here, so its record is filled in by hand."""
    counts = SGLANG.evaluate(
        """
import msgspec
from sglang.srt.speculative.spec_decoding_metrics import populate_spec_info
from dyn_cli.backends.sglang.engine import _output
from dyn_cli.core.request import Sampling

populate_spec_info(
    meta := {}, num_draft_tokens=4, completion_tokens=8, verify_ct=3, num_correct_drafts=5,
    num_cap_tokens=None, num_block_accept_tokens=None, correct_drafts_histogram=None,
    cap_lens_histogram=None,
)
print(json.dumps(msgspec.to_builtins(_output(Sampling(max_tokens=8), [1], meta).speculation)))
""",
        with_dyn=True,
    )
    assert counts == {"drafts": 3, "drafted_tokens": 9, "accepted_tokens": 5}
