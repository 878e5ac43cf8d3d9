"""Logprobs in the three shapes that clients know."""

from collections.abc import Iterable
from itertools import accumulate

from dyn_cli.core.request import Logprob
from dyn_cli.frontend.protocols.common.fields import Json
from dyn_cli.ipc.link import OutputLogprobs


def join_scores(parts: Iterable[OutputLogprobs | None]) -> OutputLogprobs | None:
    if not (given := [part for part in parts if part]):
        return None
    spellings = {n: spelling for part in given for n, spelling in part.spellings.items()}
    return OutputLogprobs(
        [entry for part in given for entry in part.tokens], given[0].prompt, spellings
    )


def for_chat(scores: OutputLogprobs, *, as_ids: bool = False) -> Json:
    def token(token_id: int, logprob: float) -> Json:
        spelling = list(scores.spellings[token_id])
        return {"token": _label(scores, token_id, as_ids), "logprob": logprob, "bytes": spelling}

    content = [
        token(entry.token_id, entry.logprob) | {"top_logprobs": [token(*t) for t in entry.top]}
        for entry in scores.tokens
    ]
    return {"content": content, "refusal": None}


def for_completion(
    scores: OutputLogprobs, offset: int, *, as_ids: bool = False
) -> tuple[Json, int]:
    """Also returns the offset of the next token."""
    texts = [_label(scores, entry.token_id, as_ids) for entry in scores.tokens]
    *offsets, end = accumulate((_characters(scores, e) for e in scores.tokens), initial=offset)
    return {
        "tokens": texts,
        "token_logprobs": [entry.logprob for entry in scores.tokens],
        "top_logprobs": [
            {_label(scores, n, as_ids): value for n, value in _with_chosen(entry).items()}
            for entry in scores.tokens
        ],
        "text_offset": offsets,
    }, end


def with_prompt(scores: OutputLogprobs, first_token_id: int, *, as_ids: bool) -> tuple[Json, int]:
    """`for_completion` with the prompt in front. Its first token follows nothing, so has none."""
    entries = [Logprob(first_token_id, 0), *scores.prompt, *scores.tokens]
    shown, end = for_completion(OutputLogprobs(entries, [], scores.spellings), 0, as_ids=as_ids)
    shown["token_logprobs"][0] = shown["top_logprobs"][0] = None
    return shown, end


def for_prompt(scores: OutputLogprobs) -> list[Json | None]:
    """As vLLM has it, except that a token outside the likeliest has no rank."""

    def position(entry: Logprob) -> Json:
        ranks = {n: rank for rank, (n, _) in enumerate(entry.top, 1)}
        return {
            str(n): {
                "logprob": value,
                "rank": ranks.get(n),
                "decoded_token": text_of_token(scores, n),
            }
            for n, value in _with_chosen(entry).items()
        }

    return [None, *map(position, scores.prompt)]


def _with_chosen(entry: Logprob) -> dict[int, float]:
    return {entry.token_id: entry.logprob, **dict(entry.top)}


def _label(scores: OutputLogprobs, token_id: int, as_id: bool) -> str:
    return f"token_id:{token_id}" if as_id else text_of_token(scores, token_id)


def text_of_token(scores: OutputLogprobs, token_id: int) -> str:
    """Part of a character is escaped, so that two such tokens stay apart as keys."""
    return scores.spellings[token_id].decode(errors="backslashreplace")


def _characters(scores: OutputLogprobs, entry: Logprob) -> int:
    """That begin in this token: every byte of UTF-8 but those that continue one."""
    return sum(byte & 0xC0 != 0x80 for byte in scores.spellings[entry.token_id])
