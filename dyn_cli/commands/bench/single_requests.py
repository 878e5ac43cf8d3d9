"""The workloads of `dyn bench` whose responses are not streamed: embed, rerank and transcribe."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random

import msgspec

from dyn_cli.commands.bench.conversation import BenchConversation, SingleRequest, generate_text
from dyn_cli.commands.bench.response import ReportedUsage, TimedResponse
from dyn_cli.commands.sample_media import record_noise

_QUERY_TOKENS = 12


@dataclass(frozen=True, slots=True, kw_only=True)
class SingleRequestWorkload:
    """Batches of random text, or recordings of noise. The fields are command-line options."""

    name: str
    requests: int
    prompt_tokens: int = 0
    batch_size: int = 1
    audio_seconds: int = 0
    think_ms = 0

    def generate(self, words: Sequence[str], seed: int) -> Iterator[BenchConversation]:
        random = Random(seed)
        for _ in range(self.requests):
            yield BenchConversation([], 0, single_request=self._build_request(words, random))

    def _build_request(self, words: Sequence[str], random: Random) -> SingleRequest:
        if self.name == "transcribe":
            file = record_noise(self.audio_seconds, random)
            return SingleRequest("/v1/audio/transcriptions", {"language": "en"}, file)
        texts = [generate_text(words, self.prompt_tokens, random) for _ in range(self.batch_size)]
        if self.name == "embed":
            return SingleRequest("/v1/embeddings", {"input": texts, "encoding_format": "base64"})
        query = generate_text(words, _QUERY_TOKENS, random)
        return SingleRequest("/v1/rerank", {"query": query, "documents": texts})


class _WholeBody(msgspec.Struct):
    """The one field of a response that a benchmark reads."""

    usage: ReportedUsage | None = None


class WholeResponse(TimedResponse):
    """A response that is one JSON object. Its end counts as its first token."""

    def feed(self, data: bytes) -> None:
        self._partial_line += data

    def finish(self) -> None:
        self.ended_at = time.perf_counter()
        body, self._partial_line = self._partial_line, b""
        if self.error:
            return
        self.token_times.append(self.ended_at)
        try:
            self.usage = msgspec.json.decode(body, type=_WholeBody).usage or ReportedUsage()
        except msgspec.DecodeError:
            self.error = "the response is not a complete JSON object"
