"""Shortens a prompt as vLLM's `truncate_prompt_tokens` and `truncation_side` ask."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from dyn_cli.core.packed import PackedPrompt, PackedTokens, pack_tokens

# A prompt is tokenized whole before it is truncated, so its length needs a limit too.
MAX_TOKENS_TO_TRUNCATE = 2**18


class PromptTruncation(Struct, frozen=True):
    """The length to which a request wants its prompts cut."""

    max_tokens: int
    """The number of tokens to keep, or -1 for as many as leave room for the output."""
    side: Literal["left", "right"] = "left"
    """The end of the prompt that is dropped."""


def truncate_prompt(
    prompt: PackedPrompt, truncation: PromptTruncation, added: PackedTokens
) -> PackedPrompt:
    """Cut a prompt to `truncation.max_tokens` tokens, which must be at least 1.

    `added` has the special tokens that the tokenizer put around the text, such as the
    beginning-of-sequence token. They stay, and count towards the length.
    """
    token_ids, length = prompt.token_ids, truncation.max_tokens
    if len(token_ids) <= length:
        return prompt
    if len(added) > length:
        added = pack_tokens()
    num_leading = 0
    while num_leading < len(added) and added[num_leading] == token_ids[num_leading]:
        num_leading += 1
    leading, trailing = added[:num_leading], added[num_leading:]
    text = token_ids[num_leading : len(token_ids) - len(trailing)]
    num_kept = length - len(added)
    if truncation.side == "left":
        return replace(prompt, token_ids=leading + text[len(text) - num_kept :] + trailing)
    # What the preprocessor said about the prompt's end no longer holds.
    return replace(prompt, token_ids=leading + text[:num_kept] + trailing, reasoning_open=None)
