"""What dyn reads from a GGUF file's header, and the files that it rejects."""

import random

import gguf
import pytest

from dyn_cli.core.errors import ConfigError
from dyn_cli.processing.gguf.conversion import convert_metadata
from tests.support.gguf_models import (
    build_vocabulary,
    convert_to_gguf,
    read_gguf_card,
    write_metadata,
)
from tests.support.tiny_models import make_tiny_model


@pytest.fixture(scope="module")
def vocabulary():
    return build_vocabulary(300, bos_token_id=1, eos_token_id=2)


def test_a_split_model_is_described_as_a_whole_from_any_of_its_parts(tmp_path):
    model = make_tiny_model(tmp_path, vocab_size=300)
    convert_to_gguf(tmp_path, tmp_path / "m.gguf", "Q8_0", split_max_tensors=8)
    parts = sorted(tmp_path.glob("m-*-of-00003.gguf"))
    described = convert_metadata(parts[1]).gguf
    assert (described.path, described.quantization) == (str(parts[0]), "Q8_0")
    assert described.num_parameters == model.num_parameters()
    assert described.size_bytes == sum(part.stat().st_size for part in parts)
    parts[2].unlink()
    with pytest.raises(ConfigError, match=r"00003-of-00003\.gguf cannot be read: No such file"):
        convert_metadata(parts[0])


def test_the_card_has_the_files_templates_context_and_sampling_defaults(vocabulary, tmp_path):
    metadata = vocabulary | {
        "llama.context_length": 4096,
        "general.sampling.top_p": 0.95,
        "general.sampling.top_k": 20,
        "tokenizer.chat_template": "{{ bos_token }}",
        "tokenizer.chat_template.tool_use": "{{ tools }}",
    }
    card = read_gguf_card(write_metadata(tmp_path / "m.gguf", metadata))
    assert card.chat_templates == {"default": "{{ bos_token }}", "tool_use": "{{ tools }}"}
    assert card.context_length == 4096
    assert card.default_sampling == {"top_p": 0.95, "top_k": 20}


@pytest.mark.parametrize(
    ("control_tokens", "expected"),
    [
        (["<s>", "</s>"], {"</s>"}),
        (["<bos>", "<eos>", "<end_of_turn>"], {"<eos>", "<end_of_turn>"}),
        (["<s>", "<|endoftext|>", "<|end|>"], {"<|endoftext|>", "<|end|>"}),
        (["<s>", "<|return|>", "<|end|>", "<|call|>"], {"<|return|>", "<|call|>"}),
    ],
)
def test_a_turn_also_ends_at_tokens_that_the_file_does_not_declare(
    tmp_path, control_tokens, expected
):
    metadata = build_vocabulary(300, tokens=control_tokens, eos_token_id=1)
    card = read_gguf_card(write_metadata(tmp_path / "m.gguf", metadata))
    assert {control_tokens[token_id] for token_id in card.eos_token_ids} == expected


def test_each_quantization_has_the_gguf_packages_name(vocabulary, tmp_path):
    for file_type in set(gguf.LlamaFileType) - {gguf.LlamaFileType.GUESSED}:
        path = write_metadata(
            tmp_path / "m.gguf", vocabulary | {"general.file_type": int(file_type)}
        )
        assert convert_metadata(path).gguf.quantization == file_type.name.partition("_")[2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.type": "adapter"}, "Pass the GGUF file of the model itself"),
        ({"llama.pooling_type": 1}, "holds an embedding model or a reranker"),
        ({"llama.attention.causal": False}, "holds an embedding model or a reranker"),
        ({"tokenizer.ggml.tokens": [1, 2]}, "has no valid vocabulary"),
    ],
)
def test_a_file_that_cannot_generate_text_is_rejected(vocabulary, tmp_path, changes, message):
    with pytest.raises(ConfigError, match=message):
        convert_metadata(write_metadata(tmp_path / "m.gguf", vocabulary | changes))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not a GGUF file"),
        (b"version https://git-lfs", "run `git lfs pull`"),
        (b"GGUF\3\0", "cut short or damaged"),
        (b"GGUF\1" + bytes(19), "its version is 1"),
    ],
)
def test_a_file_in_another_format_is_rejected(tmp_path, content, message):
    (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        convert_metadata(tmp_path / "m.gguf")


def test_a_damaged_header_is_read_or_rejected_but_never_crashes(vocabulary, tmp_path):
    path = write_metadata(tmp_path / "m.gguf", {"general.file_type": 7} | vocabulary)
    whole, generator, num_rejected = path.read_bytes(), random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[generator.randrange(generator.choice([300, len(whole)]))] = generator.randrange(256)
        path.write_bytes(damaged[: generator.choice([None, None, generator.randrange(len(whole))])])
        try:
            convert_metadata(path)
        except ConfigError:
            num_rejected += 1
    assert num_rejected > 100
