"""`dyn chat`: answers go to standard output, and all else to standard error."""

import importlib
import json
import select
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import httpx

from dyn_cli.commands.manage.address import ServerAddress, printable, refusal
from dyn_cli.core.errors import ConfigError, LaunchError
from dyn_cli.launcher.console.plain import write_line

_HELP = "Ctrl-C cuts an answer short, /clear forgets the conversation, and Ctrl-D or /exit ends it."
_PIPE_WAIT_S = 3
Message = dict[str, str]


def chat(
    address: ServerAddress, question: str, system: str | None, fields: Mapping[str, Any]
) -> None:
    """What comes through a pipe follows the question."""
    piped = "" if sys.stdin.isatty() else _piped(has_question=bool(question))
    question = "\n\n".join(filter(None, (question, piped)))
    if not (question or sys.stdin.isatty()):
        raise ConfigError("There is no question. Give one as an argument, or through a pipe.")
    body = {name: value for name, value in fields.items() if value is not None}
    body = {"model": body.get("model") or address.first_model(), "stream": True} | body
    opening = [{"role": "system", "content": system}] if system else []
    if question:
        _answer(address, body | {"messages": [*opening, {"role": "user", "content": question}]})
    else:
        _converse(address, body, opening)


def _piped(*, has_question: bool) -> str:
    """A CI job's input is often a pipe that nobody writes to or closes."""
    if has_question and not select.select([sys.stdin], [], [], _PIPE_WAIT_S)[0]:
        write_line(
            sys.stderr, f"Nothing came through the pipe in {_PIPE_WAIT_S} s, so it is left out."
        )
        return ""
    return sys.stdin.buffer.read().decode(errors="replace").strip()


def _converse(address: ServerAddress, body: Mapping[str, Any], opening: list[Message]) -> None:
    with suppress(ImportError):
        importlib.import_module("readline")  # gives `input` its editing and history
    write_line(sys.stderr, f"Chatting with {printable(body['model'])}.\n{_HELP}")
    messages = opening
    while True:
        try:
            if (line := input("\n> ").strip()) == "/exit":
                return None
            if line == "/clear":
                messages = opening
            elif line:
                asked = [*messages, {"role": "user", "content": line}]
                text = _answer(address, {**body, "messages": asked})
                messages = [*asked, {"role": "assistant", "content": text}]
        except EOFError:
            return write_line(sys.stderr, "")
        except KeyboardInterrupt:
            write_line(sys.stderr, "")
        except LaunchError as error:
            write_line(sys.stderr, f"dyn: error: {error}")


def _answer(address: ServerAddress, body: Mapping[str, Any]) -> str:
    pieces, finish, is_thinking = [], None, False
    for choice in _choices(address, body):
        delta, finish = choice.get("delta") or {}, choice.get("finish_reason") or finish
        if thought := delta.get("reasoning_content") or delta.get("reasoning"):
            style = "\x1b[2m{}\x1b[0m" if sys.stderr.isatty() else "{}"
            print(style.format(printable(thought)), end="", file=sys.stderr, flush=True)
            is_thinking = True
        if text := delta.get("content"):
            if is_thinking:
                write_line(sys.stderr, "")
            print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
            pieces.append(text)
            is_thinking = False
    print(flush=True)
    if finish is None:
        raise LaunchError("The answer broke off.")
    if finish == "length":
        write_line(sys.stderr, "(The answer reached its token limit.)")
    return "".join(pieces)


def _choices(address: ServerAddress, body: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    sent = {"content": json.dumps(body), "headers": {"content-type": "application/json"}}
    try:
        with (
            address.client(timeout_s=None) as http,
            http.stream("POST", "/v1/chat/completions", **sent) as response,  # type: ignore[arg-type]
        ):
            if not response.is_success:
                raise LaunchError(refusal(response.status_code, response.read()))
            rest = b""
            for data in response.iter_bytes():  # `iter_lines` also splits at U+2028
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                        if "error" in (event := json.loads(line[5:])):
                            raise LaunchError(refusal(response.status_code, line[5:]))
                        yield from event.get("choices") or ()
    except (httpx.HTTPError, ValueError) as error:
        raise address.unreachable(error) from error
