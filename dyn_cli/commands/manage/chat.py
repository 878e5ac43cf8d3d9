"""`dyn chat`: sends one prompt to a server, or holds an interactive conversation.

Only the responses' content goes to standard output, so that it can be piped. Reasoning and messages
from dyn go to standard error.
"""

import importlib
import json
import mimetypes
import os
import select
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import httpx

from dyn_cli.commands.manage.address import ServerAddress, format_http_error, sanitize_for_terminal
from dyn_cli.commands.sample_media import build_image_part, encode_data_url
from dyn_cli.core.errors import ConfigError, DynError, LaunchError
from dyn_cli.core.paths import expand_user_path
from dyn_cli.launcher.console.plain import write_line

_USAGE = (
    "Ctrl-C interrupts a response, /clear starts a new conversation, and Ctrl-D or /exit quits.\n"
    "/image FILE attaches a picture to your next message."
)
_PIPE_TIMEOUT_S = 3
_DIM = "\x1b[2m{}\x1b[0m"

_Message = dict[str, Any]


def run_chat(
    address: ServerAddress,
    prompt: str,
    system_prompt: str | None,
    fields: Mapping[str, Any],
    images: Sequence[str] = (),
) -> None:
    """Send `prompt` with any piped input appended. If there is neither, chat interactively.

    `fields` go into every request, except those that are None.
    """
    attached = list(map(_load_image, images))
    if not sys.stdin.isatty():
        prompt = "\n\n".join(filter(None, (prompt, _read_stdin(is_optional=bool(prompt)))))
        if not prompt:
            raise ConfigError("There is no prompt. Pass one as an argument or on standard input.")
    body = {name: value for name, value in fields.items() if value is not None}
    body = {"model": body.get("model") or address.fetch_first_model(), "stream": True} | body
    messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
    if prompt:
        try:
            _print_response(address, body, [*messages, _build_user_message(prompt, attached)])
        except BrokenPipeError:  # the reader, such as `head`, has all that it wants
            # Python flushes its output once more as it exits, which would fail in the same way.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    else:
        _chat_interactively(address, body, messages, attached)


def _load_image(name: str) -> _Message:
    """Return the content part for an image's file or URL."""
    if name.lower().startswith(("http://", "https://", "data:")):
        return build_image_part(name)
    try:
        data = expand_user_path(name).read_bytes()
    except OSError as error:
        raise ConfigError(f"dyn cannot read the image {name}: {error.strerror}.") from error
    return build_image_part(encode_data_url(data, mimetypes.guess_type(name)[0] or "image/png"))


def _build_user_message(text: str, images: list[_Message]) -> _Message:
    return {
        "role": "user",
        "content": [*images, {"type": "text", "text": text}] if images else text,
    }


def _read_stdin(*, is_optional: bool) -> str:
    # In a CI job, standard input is often a pipe that is never written to or closed.
    if is_optional and not select.select([sys.stdin], [], [], _PIPE_TIMEOUT_S)[0]:
        write_line(
            sys.stderr,
            f"Standard input stayed empty for {_PIPE_TIMEOUT_S} s, so only the prompt is sent.",
        )
        return ""
    return sys.stdin.buffer.read().decode(errors="replace").strip()


def _chat_interactively(
    address: ServerAddress,
    body: Mapping[str, Any],
    initial_messages: list[_Message],
    attached: list[_Message],
) -> None:
    """Read prompts until the user quits. A failed or interrupted turn stays out of the history."""
    with suppress(ImportError):
        importlib.import_module("readline")  # gives `input` line editing and history
    write_line(sys.stderr, f"Chatting with {sanitize_for_terminal(body['model'])}.\n{_USAGE}")
    history = initial_messages
    while True:
        try:
            line = input("\n> ").strip()
            if line == "/exit":
                return
            if line == "/clear":
                history, attached = initial_messages, []
            elif line.startswith("/image "):
                attached.append(_load_image(line.removeprefix("/image ").strip(" '\"")))
            elif line:
                messages, attached = [*history, _build_user_message(line, attached)], []
                content = _print_response(address, body, messages)
                history = [*messages, {"role": "assistant", "content": content}]
        except EOFError:
            write_line(sys.stderr, "")
            return
        except KeyboardInterrupt:
            write_line(sys.stderr, "")
        except DynError as error:
            write_line(sys.stderr, f"dyn: error: {error}")


def _print_response(
    address: ServerAddress, body: Mapping[str, Any], messages: list[_Message]
) -> str:
    """Request a chat completion, print it as it streams, and return its content."""
    pieces = []
    finish_reason = None
    is_in_reasoning = False
    for choice in _stream_choices(address, {**body, "messages": messages}):
        finish_reason = choice.get("finish_reason") or finish_reason
        delta = choice.get("delta") or {}
        reasoning = delta.get("reasoning_content") or delta.get("reasoning")
        if reasoning:
            shown = sanitize_for_terminal(reasoning)
            shown = _DIM.format(shown) if sys.stderr.isatty() else shown
            print(shown, end="", file=sys.stderr, flush=True)
            is_in_reasoning = True
        content = delta.get("content")
        if content:
            if is_in_reasoning:
                write_line(sys.stderr, "")
            shown = sanitize_for_terminal(content) if sys.stdout.isatty() else content
            print(shown, end="", flush=True)
            pieces.append(content)
            is_in_reasoning = False
    print(flush=True)
    if finish_reason is None:
        raise LaunchError("The server ended the stream before the response was complete.")
    if finish_reason == "length":
        write_line(sys.stderr, "(The response was cut off at its token limit.)")
    return "".join(pieces)


def _stream_choices(address: ServerAddress, body: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the choices of each chunk of a streamed chat completion."""
    content, headers = json.dumps(body), {"content-type": "application/json"}
    try:
        with (
            address.open_client(timeout_s=None) as http,
            http.stream(
                "POST", "/v1/chat/completions", content=content, headers=headers
            ) as response,
        ):
            if not response.is_success:
                raise LaunchError(format_http_error(response.status_code, response.read()))
            for data in _iter_sse_data(response):
                chunk = json.loads(data)
                if "error" in chunk:
                    raise LaunchError(format_http_error(response.status_code, data))
                yield from chunk.get("choices") or ()
    except (httpx.HTTPError, ValueError) as error:
        raise address.build_connection_error(error) from error


def _iter_sse_data(response: httpx.Response) -> Iterator[bytes]:
    """Yield the data of each server-sent event, except the final `[DONE]`."""
    # httpx's `iter_lines` would also split at U+2028, which JSON allows inside a string.
    partial_line = b""
    for received in response.iter_bytes():
        *lines, partial_line = (partial_line + received).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                yield line[5:]
