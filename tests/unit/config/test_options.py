import re

import pytest

from dyn_cli.config.options import OPTIONS
from dyn_cli.config.resolution import resolve_settings
from dyn_cli.core.errors import ConfigError


def test_every_help_line_is_a_sentence_that_names_only_real_flags():
    for option in OPTIONS.values():
        assert re.fullmatch(r"[A-Z].*\.", option.help), option.name
        assert set(re.findall(r"--(?:no-)?([a-z][a-z-]+)", option.help)) <= OPTIONS.keys()


def test_every_default_can_be_typed_as_the_help_shows_it():
    for option in OPTIONS.values():
        if option.default_text and option.arity != "many":
            assert option.parse(option.default_text) == option.default, option.name


def test_a_pool_accepts_exactly_the_options_of_pool_scope(config):
    def is_rejected_in_a_pool(name):
        try:
            resolve_settings(config(f"pools:\n- {name}: 2"), {})
        except ConfigError as error:
            return "applies to the whole server" in str(error)
        return False

    # An option that may restate its default is parsed first, so its value would have to be valid.
    options = [option for option in OPTIONS.values() if not option.default_allowed_anywhere]
    rejected = [option.name for option in options if is_rejected_in_a_pool(option.name)]
    assert rejected == [option.name for option in options if option.scope == "server"]


@pytest.mark.parametrize("role", ["frontend", "worker"])
def test_one_file_can_hold_the_options_of_both_roles(config, role):
    args = config("dyn-discovery: etcd://a/b\ndyn-router: random\ndyn-link-port: 7000")
    links = resolve_settings(args, {}, role).cluster.links
    assert links.port == (7000 if role == "worker" else 0)
