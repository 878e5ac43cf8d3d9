"""dyn's preprocessor as the frontend runs it: with every shortcut that the model allows."""

from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import Chat, Prompt, Text
from dyn_cli.processing.preprocessor import TemplatePreprocessor
from dyn_cli.processing.tokenizer.fast import Encode, fast_encoder
from dyn_cli.processing.tokenizer.loading import HAS_TOKENIZERS_V1, get_tokenizer_path
from dyn_cli.processing.tokenizer.segments import SegmentCache, cut_points


class CachingPreprocessor:
    def __init__(self, card: ModelCard, cache_bytes: int) -> None:
        self._file = get_tokenizer_path(card)
        self._plain = plain = TemplatePreprocessor(card)
        self._encode: Encode = plain.encode_text
        self._added = list(plain.tokenizer.get_added_tokens_decoder().values())
        self._adds_tokens = plain.encode_text("a", True) != plain.encode_text("a", False)
        templates = "\0".join([*card.chat_templates.values(), *card.special_tokens.values()])
        self.cache = SegmentCache(cut_points(self._added, templates), cache_bytes)
        self.is_fast = HAS_TOKENIZERS_V1
        self.decode = plain.decode
        self.highest_id: int | None = None

    def speed_up(self) -> None:
        """It takes a while, and requests need not wait for it."""
        highest_id = max(self._plain.tokenizer.get_vocab().values())
        self.highest_id = max(highest_id, *self._plain.encode_text("a", True), 0)
        if not self.is_fast:
            added = (token.content for token in self._added)
            if fast := fast_encoder(self._file, self._plain.encode_text, added):
                self._encode, self.is_fast = fast, True

    def encode(self, source: Chat | Text, cache_salt: str | None = None) -> Prompt:
        text = self._plain.render(source)
        if isinstance(source, Text) or (source.add_special_tokens and self._adds_tokens):
            return Prompt(self._encode(text, source.add_special_tokens))
        return Prompt(self.cache.encode(text, cache_salt, lambda part: self._encode(part, False)))
