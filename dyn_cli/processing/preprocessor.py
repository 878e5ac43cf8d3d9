"""dyn's own preprocessor: the model's chat template and tokenizer.json, without transformers."""

from dyn_cli.core.card import ModelCard
from dyn_cli.core.processing import Chat, Preprocessor, Prompt, Text
from dyn_cli.processing.chat.renderer import ChatRenderer
from dyn_cli.processing.chat.template import compile_template
from dyn_cli.processing.tokenizer import load_tokenizer


def default_preprocessor(card: ModelCard) -> Preprocessor:
    return _TemplatePreprocessor(card)


class _TemplatePreprocessor:
    def __init__(self, card: ModelCard) -> None:
        self._tokenizer = load_tokenizer(card)
        self._renderer = ChatRenderer(card, compile_template)

    def encode(self, source: Chat | Text) -> Prompt:
        text = self._renderer.render(source) if isinstance(source, Chat) else source.text
        # The batch call, unlike `encode`, releases the GIL and skips the offsets.
        (encoding,) = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=source.add_special_tokens
        )
        return Prompt(encoding.ids)

    def decode(self, token_ids: list[int]) -> str:
        text: str = self._tokenizer.decode(token_ids, skip_special_tokens=False)
        return text
