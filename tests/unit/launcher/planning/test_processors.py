"""The launcher's choice between dyn's processors and the engine's."""

import pytest
from msgspec.structs import replace

from dyn_cli.backends.registry import load_backend
from dyn_cli.config.resolution import resolve_settings
from dyn_cli.core.errors import ConfigError
from dyn_cli.launcher.planning.processors import choose_processors
from dyn_cli.processing.model_support import ModelSupport


def choose(card, *flags, template_problem=None, engine_problem=None):
    settings = resolve_settings(list(map(str, flags)), {}).pools[0].processing
    support = ModelSupport(template_problem=template_problem)
    return choose_processors(card, support, settings, load_backend("vllm"), engine_problem)


def test_a_parser_plugin_selects_the_engines_postprocessor(card, tmp_path):
    plugin = tmp_path / "parser.py"
    plugin.touch()
    plan = choose(card, "--tool-parser-plugin", plugin)
    assert (plan.preprocessor.code, plan.postprocessor.code) == ("dyn", "engine")
    assert plan.card.parser_plugins == {"--tool-parser-plugin": str(plugin)}


def test_a_missing_parser_plugin_is_rejected(card, tmp_path):
    with pytest.raises(ConfigError, match=r"parser\.py does not exist"):
        choose(card, "--tool-parser-plugin", tmp_path / "parser.py")


def test_a_model_without_a_template_needs_no_engine_preprocessor(card):
    card = replace(card, chat_templates={})
    plan = choose(card, template_problem="there is no template", engine_problem="Install vLLM.")
    assert plan.preprocessor.code == "dyn"
    assert "only completions work" in plan.preprocessor.reason


def test_an_engine_preprocessor_that_cannot_run_is_rejected_with_the_reason(card):
    with pytest.raises(ConfigError, match=r"because the template fails\. Install vLLM"):
        choose(card, template_problem="the template fails", engine_problem="Install vLLM.")


def test_forbidding_a_needed_engine_preprocessor_is_rejected(card):
    with pytest.raises(ConfigError, match="Remove --no-dyn-backend-preprocessor"):
        choose(card, "--no-dyn-backend-preprocessor", template_problem="the template fails")


def test_helpers_for_the_built_in_preprocessor_get_a_notice(card):
    plan = choose(card, "--dyn-preprocessor-helpers", 2)
    assert "--dyn-preprocessor-helpers has no effect" in plan.messages[-1].text
