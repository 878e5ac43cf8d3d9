"""dyn's own preprocessor: the model's chat template and tokenizer.json, without transformers."""

from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import Chat, Preprocessor, Prompt, Text
from dyn_cli.processing.chat.control_tokens import ControlTokenEscaper, find_control_tokens
from dyn_cli.processing.chat.renderer import ChatRenderer
from dyn_cli.processing.chat.template import compile_template
from dyn_cli.processing.tokenizer.loading import HAS_TOKENIZERS_V1, load_tokenizer


def default_preprocessor(card: ModelCard) -> Preprocessor:
    """Return dyn's built-in preprocessor for a model. A plug-in can wrap it.

    Raise `ConfigError` if the model has no usable tokenizer.json, or an invalid chat template.
    """
    return TemplatePreprocessor(card)


class TemplatePreprocessor:
    """Renders a chat with the model's Jinja template, and tokenizes the text. It caches nothing."""

    def __init__(self, card: ModelCard) -> None:
        self.tokenizer = load_tokenizer(card)
        self._renderer = ChatRenderer(card, compile_template)
        added = self.tokenizer.get_added_tokens_decoder().values()
        self.escaper = ControlTokenEscaper(
            find_control_tokens(card, {token.content: token.special for token in added}),
            lambda text: self.encode_text(text, False),
        )

    def encode(self, source: Chat | Text) -> Prompt:
        if isinstance(source, Chat):
            return self.escaper.encode(source, self._render_and_encode)
        return self._render_and_encode(source)

    def _render_and_encode(self, source: Chat | Text) -> Prompt:
        return Prompt(self.encode_text(self.render(source), source.add_special_tokens))

    def render(self, source: Chat | Text) -> str:
        return self._renderer.render(source) if isinstance(source, Chat) else source.text

    def encode_text(self, text: str, add_special_tokens: bool) -> list[int]:
        if HAS_TOKENIZERS_V1:
            encoding = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        else:  # In 0.x, only the batch method releases the GIL and skips computing offsets.
            (encoding,) = self.tokenizer.encode_batch_fast(
                [text], add_special_tokens=add_special_tokens
            )
        token_ids: list[int] = encoding.ids
        return token_ids

    def decode(self, token_ids: list[int]) -> str:
        text: str = self.tokenizer.decode(token_ids, skip_special_tokens=False)
        return text
