"""The sim backend's flags, which also exercise the shared `EngineArgumentParser`."""

import pytest

from dyn_cli.backends.sim.arguments import parse_args
from dyn_cli.core.errors import ConfigError


def test_flags_accept_underscores_and_size_suffixes():
    args = parse_args(["--max_model_len=2K", "--step_ms", "0.5", "--no-enable-prefix-caching"])
    assert (args.max_model_len, args.step_ms, args.enable_prefix_caching) == (2048, 0.5, False)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--step-msec", "1"], "Did you mean --step-ms"),
        (["--prot", "1"], "unrecognized arguments: --prot"),
        (["--block-size", "0"], "'0' is not a whole number of 1 or more"),
        (["--step-ms", "fast"], "'fast' is not a number of 0 or more"),
        (["--step-ms", "1", "org/model"], "MODEL goes before"),
    ],
)
def test_an_invalid_flag_is_rejected_with_its_cause(args, message):
    with pytest.raises(ConfigError, match=message):
        parse_args(args)
