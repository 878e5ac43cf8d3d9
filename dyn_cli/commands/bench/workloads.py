"""What is asked, and in which order. Nothing here sends anything."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random

from dyn_cli.commands.replay.trace import Trace

# Each is one token in the usual vocabularies, so that a length in words is one in tokens.
COMMON_WORDS = """time year way day man thing world life hand part child eye place work week case
point group number fact water room area money story month book job word side kind head house friend
power hour game line end law car city name team idea body back face level door art war party result
change reason girl air force sea tree road fire light rain good new first last long great little old
right big high small large next early young few bad same able make know take see come think look
give use find tell ask seem feel try leave call""".split()  # noqa: SIM905
_RUN_WORDS = 12


@dataclass(frozen=True, slots=True)
class Conversation:
    questions: Sequence[str]
    """Each is sent once the one before has its answer."""
    max_tokens: int
    system: str = ""
    due_s: float = 0
    """In a trace, when it arrives."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Shape:
    prompt_tokens: int
    max_tokens: int
    prefix_tokens: int = 0
    prefix_groups: int = 1
    turns: int = 1
    turn_tokens: int = 0


def made_up(shape: Shape, requests: int, words: Sequence[str], seed: int) -> Iterator[Conversation]:
    random = Random(seed)
    systems = [_text(words, shape.prefix_tokens, random) for _ in range(shape.prefix_groups)]
    for first in range(0, requests, shape.turns):
        later = min(shape.turns, requests - first) - 1
        lengths = (shape.prompt_tokens, *[shape.turn_tokens] * later)
        questions = [_text(words, length, random) for length in lengths]
        yield Conversation(questions, shape.max_tokens, random.choice(systems))


def traced(trace: Trace, speed: float, words: Sequence[str], seed: int) -> Iterator[Conversation]:
    """Equal hash ids give equal text."""
    start_ms, size = trace.arrivals[0].timestamp, trace.block_size
    for arrival in trace.arrivals:
        blocks = (
            _text(words, min(size, arrival.input_length - n * size), Random(f"{seed}/{block}"))
            for n, block in enumerate(arrival.hash_ids)
        )
        due_s = (arrival.timestamp - start_ms) / 1000 / speed
        yield Conversation([" ".join(blocks)], arrival.max_tokens, due_s=due_s)


def _text(words: Sequence[str], length: int, random: Random) -> str:
    """Single words first, so that no two begin alike. Runs keep a real text's phrases."""
    chosen = random.choices(words, k=_RUN_WORDS)
    while len(chosen) < length:
        start = random.randrange(len(words))
        chosen += words[start : start + _RUN_WORDS]
    return " ".join(chosen[:length])
