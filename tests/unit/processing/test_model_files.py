import pytest

from dyn_cli.core.errors import ConfigError
from tests.support.models import copy_model, read_card


def test_the_end_of_sequence_ids_of_the_config_and_the_tokenizer_are_combined(tmp_path):
    directory = copy_model(tmp_path, generation_config={"eos_token_id": [7, 0]})
    assert read_card(directory).eos_token_ids == (7, 0, 2)


def test_default_sampling_comes_from_the_model_unless_flags_say_otherwise(tmp_path):
    directory = copy_model(tmp_path, generation_config={"temperature": 0.6, "top_k": 20})
    assert read_card(directory).default_sampling == {"temperature": 0.6, "top_k": 20}
    assert read_card(directory, generation_config="vllm").default_sampling == {}
    card = read_card(directory, generation_overrides={"top_k": -1, "max_new_tokens": "9"})
    assert card.default_sampling == {"temperature": 0.6, "top_k": 0, "max_tokens": 9}
    assert card.max_tokens_cap == 9


def test_templates_are_found_in_named_lists_and_files(tmp_path):
    named = [{"name": "default", "template": "A"}, {"name": "tool_use", "template": "B"}]
    directory = copy_model(tmp_path, tokenizer_config={"chat_template": named})
    assert read_card(directory).chat_templates == {"default": "A", "tool_use": "B"}
    (directory / "chat_template.jinja").write_text("C")
    assert read_card(directory).chat_templates == {"default": "C"}
    assert read_card(directory, chat_template="D").chat_templates == {"default": "D"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"generation_overrides": {"temprature": 1}}, "cannot set temprature"),
        ({"generation_overrides": {"top_p": 7}}, "top_p"),
        ({"generation_config": "nowhere"}, "must be auto, vllm or a directory"),
    ],
)
def test_invalid_sampling_flags_are_rejected(model, options, message):
    with pytest.raises(ConfigError, match=message):
        read_card(model, **options)


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "generation_config.json"])
def test_the_error_names_a_file_that_is_not_json(tmp_path, name):
    (copy_model(tmp_path) / name).write_text("{")
    with pytest.raises(ConfigError, match=f"{name} cannot be read"):
        read_card(tmp_path)
