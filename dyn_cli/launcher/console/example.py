"""The first request that `dyn serve` suggests once it is ready."""

import json
import shlex

from dyn_cli.config.http import UNIX_SCHEME
from dyn_cli.core.model_card import ModelCard
from dyn_cli.ipc.admin import ServerInfo


def format_example(info: ServerInfo, card: ModelCard) -> str:
    """Return a curl command that sends a first request to the server."""
    route, body = _choose_example(card)
    data = f"-d {shlex.quote(json.dumps(body))}" if body else "-F file=@speech.mp3"
    key = ' -H "Authorization: Bearer YOUR_KEY"' if info.api_key else ""
    target = info.url
    if target.startswith(UNIX_SCHEME):
        target = f"--unix-socket {shlex.quote(target.removeprefix(UNIX_SCHEME))} http://localhost"
    return f"  curl {target}{route}{key} \\\n    {data}"


def _choose_example(card: ModelCard) -> tuple[str, dict[str, object] | None]:
    """Return the route for the model's task, and a JSON body unless the route takes a file."""
    if card.task == "transcribe":
        return "/v1/audio/transcriptions", None
    if card.task == "embed":
        return "/v1/embeddings", {"input": "Hello!"}
    if card.task == "classify" and len(card.pooling.labels) == 1:
        return "/v1/rerank", {"query": "Which is a pet?", "documents": ["A stone.", "A cat."]}
    if card.task == "classify":
        return "/classify", {"input": "A fine film."}
    if card.chat_templates:
        return "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}
    return "/v1/completions", {"prompt": "Once upon a time"}
