"""Renders logprobs in the formats of OpenAI's chat, OpenAI's completions and vLLM's prompts."""

from collections.abc import Iterable
from itertools import accumulate

from msgspec import Raw, json

from dyn_cli.core.request import Logprob
from dyn_cli.frontend.validation import Json
from dyn_cli.ipc.link import OutputLogprobs


def join_logprobs(parts: Iterable[OutputLogprobs | None]) -> OutputLogprobs | None:
    """Join the logprobs of one sequence's deltas from `HeldOutput`, which share their token bytes.

    Only the first has the logprobs of the prompt.
    """
    present = [part for part in parts if part]
    if not present:
        return None
    tokens = [entry for part in present for entry in part.tokens]
    return OutputLogprobs(tokens, present[0].prompt, present[0].token_bytes)


def render_chat_logprobs(logprobs: OutputLogprobs, *, as_ids: bool = False) -> Json:
    def render_token(token_id: int, logprob: float) -> Json:
        label, data = _label_token(logprobs, token_id, as_ids), logprobs.token_bytes[token_id]
        return {"token": label, "logprob": logprob, "bytes": list(data)}

    content = [
        _encode(
            render_token(entry.token_id, entry.logprob)
            | {"top_logprobs": [render_token(*pair) for pair in entry.top]}
        )
        for entry in logprobs.tokens
    ]
    return {"content": content, "refusal": None}


def render_completion_logprobs(
    logprobs: OutputLogprobs, text_offset: int, *, as_ids: bool = False
) -> tuple[Json, int]:
    """Return a completion's `logprobs`, and the text offset of the token that follows them."""
    entries = logprobs.tokens
    lengths = (_count_characters(logprobs.token_bytes[entry.token_id]) for entry in entries)
    *offsets, next_offset = accumulate(lengths, initial=text_offset)
    return {
        "tokens": [_label_token(logprobs, entry.token_id, as_ids) for entry in entries],
        "token_logprobs": [entry.logprob for entry in entries],
        "top_logprobs": [
            _encode(
                {
                    _label_token(logprobs, token_id, as_ids): logprob
                    for token_id, logprob in _collect_candidates(entry).items()
                }
            )
            for entry in entries
        ],
        "text_offset": offsets,
    }, next_offset


def render_echo_logprobs(
    logprobs: OutputLogprobs, first_token_id: int, *, as_ids: bool
) -> tuple[Json, int]:
    """Return the result of `render_completion_logprobs` with the prompt's tokens in front."""
    entries = [Logprob(first_token_id, 0), *logprobs.prompt, *logprobs.tokens]
    combined = OutputLogprobs(entries, [], logprobs.token_bytes)
    rendered, next_offset = render_completion_logprobs(combined, 0, as_ids=as_ids)
    # The prompt's first token follows nothing, so it has no logprob.
    rendered["token_logprobs"][0] = rendered["top_logprobs"][0] = None
    return rendered, next_offset


def render_prompt_logprobs(logprobs: OutputLogprobs) -> list[Raw | None]:
    """Return vLLM's `prompt_logprobs`, except that a token outside the top ones has no rank."""

    def render_position(entry: Logprob) -> Json:
        ranks = {token_id: rank for rank, (token_id, _) in enumerate(entry.top, 1)}
        return {
            str(token_id): {
                "logprob": logprob,
                "rank": ranks.get(token_id),
                "decoded_token": decode_token(logprobs, token_id),
            }
            for token_id, logprob in _collect_candidates(entry).items()
        }

    return [None, *(_encode(render_position(entry)) for entry in logprobs.prompt)]


def decode_token(logprobs: OutputLogprobs, token_id: int) -> str:
    """Return a token's text. Partial characters are escaped, so that such tokens stay distinct."""
    return logprobs.token_bytes[token_id].decode(errors="backslashreplace")


def _encode(position: Json) -> Raw:
    """Encode one position at once, because its JSON takes a fifth of the memory of its dicts."""
    return Raw(json.encode(position))


def _collect_candidates(entry: Logprob) -> dict[int, float]:
    """Return the logprobs of the sampled token and of the top tokens at its position."""
    return {entry.token_id: entry.logprob, **dict(entry.top)}


def _label_token(logprobs: OutputLogprobs, token_id: int, as_id: bool) -> str:
    return f"token_id:{token_id}" if as_id else decode_token(logprobs, token_id)


def _count_characters(data: bytes) -> int:
    """Count the characters that begin in `data`: all bytes but UTF-8's continuation bytes."""
    return sum(byte & 0xC0 != 0x80 for byte in data)
