"""The checks of images, and of the models that embed, classify or transcribe."""

import math
import secrets
from random import Random

from dyn_cli.commands.sample_media import build_image_part, draw_stripes, record_noise
from dyn_cli.commands.verify.client import ConformanceClient, ConformanceResponse
from dyn_cli.commands.verify.results import expect, expect_equal, skip_unless

_TEXTS = ["Paris is the capital of France.", "A cat sat on a mat, and then on a hat, all day long."]
_TOLERANCE = 0.02  # Padding and batching change the results of 16-bit arithmetic.
_IMAGE_SIZE = 224


async def check_image(client: ConformanceClient) -> None:
    """Two images of one size have the same token ids, and must not share cached blocks."""
    salt = {"cache_salt": secrets.token_hex(8)} if client.accepts("cache_salt") else {}

    async def ask(seed: int) -> ConformanceResponse:
        image = build_image_part(draw_stripes(_IMAGE_SIZE, Random(seed)))
        content = [image, {"type": "text", "text": "Describe this picture. " * 8}]
        messages = [{"role": "user", "content": content}]
        fields = {"messages": messages, "max_tokens": 1, "dyn": client.targets[0]}
        return await client.post("/v1/chat/completions", **fields | salt)

    _, same, other = await ask(1), await ask(1), await ask(2)
    skip_unless(same.cached_tokens, "the engine has cached nothing of this prompt")
    expect(
        other.cached_tokens < same.cached_tokens,
        f"another image reused {other.cached_tokens} cached tokens, as many as the same image",
    )


async def check_embed(client: ConformanceClient) -> str:
    async def embed(texts: list[str]) -> list[list[float]]:
        response = await client.post("/v1/embeddings", input=texts)
        return [entry["embedding"] for entry in response.body["data"]]

    first, second = await embed(_TEXTS)
    (alone,) = await embed(_TEXTS[:1])
    expect(first != second, "two different texts have the same embedding")
    expect(
        math.dist(first, alone) <= _TOLERANCE * math.hypot(*alone),
        "a text's embedding changes when it is sent with a longer text",
    )
    return f"{len(first)} dimensions"


async def check_classify(client: ConformanceClient) -> str:
    async def classify(texts: list[str]) -> list[float]:
        return list((await client.post("/classify", input=texts)).body["data"][0]["probs"])

    batched, alone = await classify(_TEXTS), await classify(_TEXTS[:1])
    expect(
        math.dist(batched, alone) <= _TOLERANCE * max(1, math.hypot(*alone)),
        "a text's scores change when it is sent with a longer text",
    )
    if len(alone) > 1:
        return f"{len(alone)} labels"
    query = "What is the capital of France?"
    response = await client.post("/v1/rerank", query=query, documents=_TEXTS[::-1])
    expect_equal(len(response.body["results"]), len(_TEXTS), "the number of reranked documents")
    return "a reranker"


async def check_transcribe(client: ConformanceClient) -> None:
    file = record_noise(1, Random(0))
    first, second = [await client.upload("/v1/audio/transcriptions", file) for _ in range(2)]
    expect_equal(second["text"], first["text"], "the second transcript of one recording")
