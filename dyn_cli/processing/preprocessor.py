"""dyn's own preprocessor: the model's chat template and tokenizer.json, without transformers."""

from dyn_cli.core.card import ModelCard
from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.processing import Chat, Prompt, Text
from dyn_cli.processing.messages import normalize
from dyn_cli.processing.template import Template
from dyn_cli.processing.tokenizer import load_tokenizer


class DynPreprocessor:
    def __init__(self, card: ModelCard) -> None:
        self._card = card
        self._tokenizer = load_tokenizer(card)
        source = card.chat_templates.get("default")
        self._template = None if source is None else Template(source)

    def encode(self, source: Chat | Text) -> Prompt:
        text = self._render(source) if isinstance(source, Chat) else source.text
        # The batch call, unlike `encode`, releases the GIL and skips the offsets.
        (encoding,) = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=source.add_special_tokens
        )
        return Prompt(encoding.ids)

    def decode(self, token_ids: list[int]) -> str:
        text: str = self._tokenizer.decode(token_ids, skip_special_tokens=False)
        return text

    def _render(self, chat: Chat) -> str:
        if self._template is None:
            raise InvalidRequest(
                f"{self._card.name} has no chat template. Use /v1/completions, or start dyn with "
                "--chat-template.",
                "messages",
            )
        return self._template.render(
            {
                "tools": None,
                "documents": None,
                **self._card.special_tokens,
                **self._card.template_kwargs,
                **chat.template_kwargs,
                "messages": normalize(chat.messages),
                "add_generation_prompt": chat.add_generation_prompt,
            }
        )
