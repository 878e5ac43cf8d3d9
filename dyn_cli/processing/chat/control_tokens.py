"""Keeps text from users and tools from being encoded as the model's control tokens.

A tokenizer turns `<|im_end|>` into one control token wherever it occurs, so a pasted log could end
its turn, or forge a system message. To prevent that, a run of random digits is put inside each such
text before the template is rendered, and the digits' ids are deleted from the result. This needs
nothing from the template or the tokenizer, so it also works around an engine's preprocessor.

The digits go after the first word, as in `<|im` + digits + `_end|>`. Tokenizers split there anyway,
so the ids that remain are those of the plain characters.
"""

import json
import os.path
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import Any

import msgspec
from msgspec.structs import replace

from dyn_cli.core.memo import derive
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.packed import PackedTokens, pack_tokens
from dyn_cli.core.processing import Chat, Prompt
from dyn_cli.processing.chat.normalize import Message

_DIGITS = str(10**14 + secrets.randbelow(9 * 10**14))
_ZERO_WIDTH_SPACE = "\u200b"
_END_OF_WORD = re.compile(r"(?<=[^\W\d_])(?=[\W_])")
_MARKUP = re.compile(r"[<\[].+[>\]]")
_UNTRUSTED_ROLES = ("user", "tool")


def find_control_tokens(card: ModelCard, is_special_by_token: Mapping[str, bool]) -> list[str]:
    """Return the added tokens that outside text must not spell: none if the server allows all.

    Some models' turn markers are not flagged as special, so those in the template count too.
    """
    if card.allow_control_tokens:
        return []
    templates = "\0".join(card.chat_templates.values())
    return [
        token
        for token, is_special in is_special_by_token.items()
        if len(token.strip()) > 1
        and (is_special or (_MARKUP.fullmatch(token) and token in templates))
    ]


class ControlTokenEscaper:
    """Encodes chats so that only the template, the system and the assistant write control tokens.

    An assistant's content and reasoning are left alone, because they hold the model's own markup.
    The arguments of its calls are escaped, because they often quote what a tool has read.
    """

    def __init__(
        self, control_tokens: Collection[str], encode_text: Callable[[str], list[int]]
    ) -> None:
        """`encode_text` must add no special tokens."""
        self._tokens = sorted(control_tokens)
        self._encode_text = encode_text
        self._memo_key = object()
        # A pattern that begins with a literal is searched many times faster than one for them all.
        self._patterns = {
            first: re.compile(_build_pattern(list(tokens)))
            for first, tokens in groupby(self._tokens, lambda token: token[0])
        }

    def encode(self, chat: Chat, encode_chat: Callable[[Chat], Prompt]) -> Prompt:
        """Call `encode_chat`, with `chat` itself unless its outside text has a control token."""
        escaped = self.escape_chat(chat)
        prompt = encode_chat(escaped)
        if escaped is chat:
            return prompt
        return replace(prompt, token_ids=self.delete_digits(prompt.token_ids).tolist())

    def escape_chat(self, chat: Chat) -> Chat:
        """Return `chat` itself, or a copy whose token ids must go through `delete_digits`."""
        if not (self._tokens and self._needs_escaping(chat)):
            return chat
        kwargs = dict(chat.template_kwargs)
        if "documents" in kwargs:
            kwargs["documents"] = self._escape(kwargs["documents"])
        messages = list(map(self._escape_message, chat.messages))
        tools = self._escape(chat.tools)
        return replace(chat, messages=messages, tools=tools, template_kwargs=kwargs)

    def delete_digits(self, token_ids: Iterable[int]) -> PackedTokens:
        return _delete_runs(token_ids, self._digit_ids)

    @cached_property
    def _digit_ids(self) -> list[int]:
        """The ids of the digits, or none if the tokenizer merges them with their neighbors."""
        digit_ids = self._encode_text(f"a{_DIGITS}")[len(self._encode_text("a")) :]
        ids = self._encode_text(" ".join(_break_up(token, _DIGITS) for token in self._tokens))
        num_deleted = len(ids) - len(_delete_runs(ids, digit_ids))
        return digit_ids if num_deleted == len(self._tokens) * len(digit_ids) else []

    def _needs_escaping(self, chat: Chat) -> bool:
        documents = chat.template_kwargs.get("documents")
        if (chat.tools or documents) and self._has_token(
            msgspec.json.encode([chat.tools, documents]).decode()
        ):
            return True
        key, check = self._memo_key, self._message_has_token
        return any(derive(key, check, message) for message in chat.messages)

    def _message_has_token(self, message: Message) -> bool:
        return self._has_token("".join(_iter_outside_texts(message)))

    def _has_token(self, text: str) -> bool:
        patterns = self._patterns.items()
        return any(first in text and pattern.search(text) for first, pattern in patterns)

    def _escape_message(self, message: Message) -> Message:
        if message.get("tool_calls"):
            calls = [self._escape_call(call) for call in message["tool_calls"]]
            return message | {"tool_calls": calls}
        if message["role"] not in _UNTRUSTED_ROLES:
            return message
        escaped: Message = self._escape(message)
        if isinstance(escaped["content"], list):
            escaped["content"] = self._separate_parts(message["content"], escaped["content"])
        return escaped

    def _separate_parts(self, given: list[Message], escaped: list[Message]) -> str | list[Message]:
        """Keep the placeholders of media, and keep neighboring texts from spelling a token."""
        parts = [
            new if old["type"] == "text" else old for old, new in zip(given, escaped, strict=True)
        ]
        if not self._has_token("".join(_iter_part_texts(parts))):
            return parts
        # A template may join the parts with nothing between them.
        return "\n".join(part["text"] for part in parts)

    def _escape_call(self, call: dict[str, Any]) -> Any:
        arguments = _undo_json_escapes(call["function"]["arguments"])
        if self._has_token(arguments):
            call = call | {"function": call["function"] | {"arguments": arguments}}
        return self._escape(call)

    def _escape(self, value: Any) -> Any:
        """Return a copy of a JSON value, in which no string or key has a control token."""
        if isinstance(value, list):
            return list(map(self._escape, value))
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        while isinstance(value, str) and self._has_token(value):  # Tokens can overlap.
            # Digits that cannot be deleted would show. An invisible character is the next best.
            filler = _DIGITS if self._digit_ids else _ZERO_WIDTH_SPACE
            for pattern in self._patterns.values():
                value = pattern.sub(lambda match: _break_up(match[0], filler), value)  # noqa: B023
        return value


def _iter_outside_texts(message: Message) -> Iterator[str]:
    if message["role"] in _UNTRUSTED_ROLES:
        content = message["content"]
        if isinstance(content, str):
            yield content
        else:
            yield from _iter_part_texts(content)
        yield f"{message.get('name')} {message.get('tool_call_id')}"
    for call in message.get("tool_calls", ()):
        yield f"{call['id']} {call['function']['name']}"
        yield _undo_json_escapes(call["function"]["arguments"])


def _iter_part_texts(parts: list[Message]) -> Iterator[str]:
    """Yield the text of each content part, with a line break for the placeholder of media."""
    return (part["text"].strip() if part["type"] == "text" else "\n" for part in parts)


def _undo_json_escapes(arguments: str) -> str:
    r"""Return the arguments as a template that parses them would write them: `\u003c` as `<`."""
    if "\\u" in arguments or "\\/" in arguments:
        with suppress(ValueError, RecursionError):
            return json.dumps(json.loads(arguments), ensure_ascii=False)
    return arguments


def _break_up(token: str, filler: str) -> str:
    end_of_word = _END_OF_WORD.search(token)
    position = end_of_word.start() if end_of_word else 1
    return token[:position] + filler + token[position:]


def _build_pattern(words: list[str]) -> str:
    """Return a regular expression for sorted words, as a trie, since there can be thousands."""
    prefix = os.path.commonprefix(words)  # noqa: RUF071 (these are not paths)
    if words[0] == prefix:  # Breaking up this word also breaks up all that begin with it.
        return re.escape(prefix)
    branches = groupby((word.removeprefix(prefix) for word in words), lambda rest: rest[0])
    return f"{re.escape(prefix)}(?:{'|'.join(_build_pattern(list(b)) for _, b in branches)})"


def _delete_runs(token_ids: Iterable[int], run: list[int]) -> PackedTokens:
    return pack_tokens(pack_tokens(token_ids).tobytes().replace(pack_tokens(run).tobytes(), b""))
