import json
from functools import cached_property
from pathlib import Path


class TransformersTokenizer:
    """Loads transformers only when it must, which keeps workers quick to start."""

    def __init__(self, directory, options):
        self._directory = directory
        self._options = options
        config = json.loads(Path(directory, "tokenizer_config.json").read_text())
        ids = {t["content"]: int(n) for n, t in config["added_tokens_decoder"].items()}
        self.eos_token_id = ids[config["eos_token"]]

    @classmethod
    def from_pretrained(cls, directory, **options):
        return cls(directory, options)

    @cached_property
    def tokenizer(self):
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self._directory, **self._options)

    def encode(self, text, **options):
        return self.tokenizer.encode(text, **options)

    def decode(self, token_ids, **options):
        return self.tokenizer.decode(token_ids, **options)

    def apply_chat_template(self, conversation, **options):
        return self.tokenizer.apply_chat_template(conversation, **options)


def tokenizer_factory(directory, **options):
    return TransformersTokenizer.from_pretrained(directory, **{"trust_remote_code": True} | options)
