"""Finds the placeholders that a model's chat template writes for images, audio and video."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from dyn_cli.core.media import MediaKind, MediaPlaceholder
from dyn_cli.core.model_card import ModelCard
from dyn_cli.processing.chat.capabilities import TemplateProber, make_message
from dyn_cli.processing.chat.renderer import ChatTemplate
from dyn_cli.processing.model_files import read_config

_CONFIG_KEYS: dict[MediaKind, tuple[str, ...]] = {
    "image": ("vision_config", "vision_encoder", "image_token_id", "image_token_index"),
    "audio": ("audio_config", "audio_token_id", "audio_token_index", "sound_config"),
    "video": ("video_token_id", "video_token_index"),
}


def list_media_kinds(card: ModelCard) -> list[MediaKind]:
    """Return the kinds of media that the model's config says it was trained on."""
    config = _read_full_config(card)
    return [kind for kind, keys in _CONFIG_KEYS.items() if any(map(config.get, keys))]


def find_media_placeholders(
    card: ModelCard, template: ChatTemplate, tokenizer: Tokenizer
) -> dict[MediaKind, MediaPlaceholder]:
    """Return the placeholder of each kind of media, leaving out a kind that seems to have none."""
    config, placeholders = _read_full_config(card), {}
    added = {n: token.content for n, token in tokenizer.get_added_tokens_decoder().items()}
    for kind in list_media_kinds(card):
        token_id = config.get(f"{kind}_token_id") or config.get(f"{kind}_token_index", -1)
        text = _find_in_template(template, kind, added) or added.get(token_id)
        if text:
            token_ids = tokenizer.encode(text, add_special_tokens=False).ids
            placeholders[kind] = MediaPlaceholder(text, tuple(token_ids))
    return placeholders


def _read_full_config(card: ModelCard) -> dict[str, Any]:
    config = read_config(Path(card.model_dir))
    return config | (config.get("thinker_config") or {})  # Qwen's Omni models have it there.


def _find_in_template(template: ChatTemplate, kind: MediaKind, added: Mapping[int, str]) -> str:
    """Return the run of added tokens that one more item brings into a prompt, if there is one."""
    prober = TemplateProber(template.render_messages, template.capabilities)
    item, question = {"type": kind, "text": ""}, {"type": "text", "text": "?"}
    with_one, with_two = (
        prober.render([make_message("user", [*[item] * count, question])]) for count in (1, 2)
    )
    tokens = sorted((text for text in added.values() if text.strip()), key=len, reverse=True)
    repeated = [text for text in tokens if with_two.count(text) > with_one.count(text)]
    run = repeated and re.search(f"(?:{'|'.join(map(re.escape, repeated))})+", with_one)
    return run[0] if run else ""
