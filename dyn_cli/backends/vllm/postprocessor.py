"""vLLM's own detokenizer and parsers."""

from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager
from vllm.reasoning import ReasoningParserManager
from vllm.sampling_params import SamplingParams
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.tool_parsers import ToolParserManager
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from dyn_cli.backends.common.engine_parsers import resolve_parser_names
from dyn_cli.backends.vllm.model_config import model_config, reason
from dyn_cli.core.errors import ConfigError, InvalidRequest
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import ChatContext, Delta, FinishReason, Request
from dyn_cli.processing.parsers.parts import DeltaBuilder
from dyn_cli.processing.parsers.stop_strings import StopStringScanner
from dyn_cli.processing.plugins import import_parser_plugin


class VllmPostprocessor:
    def __init__(self, card: ModelCard) -> None:
        # vLLM's own loader only logs a plugin that fails. Both flags may name the same file.
        for plugin, flag in {plugin: flag for flag, plugin in card.parser_plugins.items()}.items():
            import_parser_plugin(flag, plugin)
        tools, reasoning = resolve_parser_names(
            card,
            "vLLM",
            ToolParserManager.list_registered(),
            ReasoningParserManager.list_registered(),
        )
        self._reasoning = reasoning
        self._reasons = reasoning is not None
        self._model = model_config(card)
        is_harmony = self._model.hf_config.model_type == "gpt_oss"
        if not is_harmony and (tools == "openai" or reasoning == "openai_gptoss"):
            raise ConfigError(
                "vLLM reads gpt-oss channels only from gpt-oss models. Use dyn's postprocessor."
            )
        try:
            self._tokenizer = cached_tokenizer_from_config(self._model)
            self._parser_class = ParserManager.get_parser(
                tool_parser_name=tools,
                reasoning_parser_name=reasoning,
                enable_auto_tools=tools is not None,
                model_name=card.name,
                is_harmony=is_harmony,
                tokenizer=self._tokenizer,
            )
        except (ValueError, TypeError, RuntimeError, OSError) as error:
            raise ConfigError(
                f"vLLM cannot postprocess for this model: {reason(error)} Check "
                "--tool-call-parser and --reasoning-parser; `none` turns either off."
            ) from error

    def reasoning_markers(self) -> tuple[str, str] | None:
        parser = ReasoningParserManager.get_reasoning_parser(self._reasoning)(self._tokenizer)
        markers = parser.reasoning_start_str, parser.reasoning_end_str
        return markers if all(markers) else None

    def begin(self, request: Request) -> "_Answer":
        decoding = request.decoding
        parser = None
        if (chat := request.chat) and self._parser_class and (chat.tools or self._reasons):
            parser = _Parser(self._parser_class, self._tokenizer, self._model, request, chat)
        # vLLM's own matching would also fire inside the reasoning.
        stops_later = parser is not None and self._reasons and not decoding.stop_in_reasoning
        params = SamplingParams(
            max_tokens=request.sampling.max_tokens,
            min_tokens=request.sampling.min_tokens,
            stop=[] if stops_later else list(decoding.stop),
            include_stop_str_in_output=decoding.include_stop_str_in_output,
            skip_special_tokens=(parser.body if parser else decoding).skip_special_tokens,
            spaces_between_special_tokens=False,
        )
        detokenizer = IncrementalDetokenizer.from_new_request(
            self._tokenizer, _core_request(request, params)
        )
        stops = StopStringScanner(
            decoding.stop if stops_later else (), keep_match=decoding.include_stop_str_in_output
        )
        return _Answer(request, detokenizer, parser, stops)


class _Parser:
    def __init__(
        self, parser_class: Any, tokenizer: Any, model: Any, request: Request, chat: ChatContext
    ) -> None:
        try:
            body = ChatCompletionRequest(
                messages=[],
                tools=chat.tools or None,
                chat_template_kwargs=chat.template_kwargs,
                skip_special_tokens=request.decoding.skip_special_tokens,
            )
        except ValueError as error:
            raise InvalidRequest(f"vLLM refuses these tools: {reason(error)}", "tools") from error
        self._prompt = request.token_ids
        self._indices: dict[int, int] = {}
        self._parser = parser_class(
            tokenizer, body.tools, chat_template_kwargs=chat.template_kwargs, model_config=model
        )
        self._parser.set_prompt_token_ids(self._prompt)
        self.body = self._parser.adjust_request(body)

    def parse(self, text: str, token_ids: list[int], parts: DeltaBuilder, *, finished: bool) -> str:
        """Puts reasoning and calls into `parts`, and returns the content."""
        message = self._parser.parse_delta(
            text, token_ids, self.body, prompt_token_ids=self._prompt, finished=finished
        )
        if message is None:
            return ""
        parts.reasoning.append(message.reasoning or "")
        for call in message.tool_calls or ():
            if call.function is not None:
                if call.index not in self._indices:
                    self._indices[call.index] = len(self._indices)
                    parts.begin_call(call.function.name or "")
                parts.add_arguments(call.function.arguments or "", self._indices[call.index])
        return str(message.content or "")


class _Answer:
    def __init__(
        self, request: Request, detokenizer: Any, parser: _Parser | None, stops: StopStringScanner
    ) -> None:
        self._sampling = request.sampling
        self._detokenizer = detokenizer
        self._parser = parser
        self._stops = stops
        self._parts = DeltaBuilder()
        self._generated = 0
        self._stop_string: str | None = None

    def push(self, token_ids: list[int], finish: FinishReason | None) -> Delta:
        # Token by token: some of vLLM's parsers lose a call that arrives in one piece.
        for used, token_id in enumerate(token_ids, 1):
            if ended := self._step([token_id], finish if used == len(token_ids) else None):
                return self._parts.take(token_ids[:used], ended, self._stop_string)
        return self._parts.take(token_ids, self._step([], finish) if finish else None)

    def _step(self, token_ids: list[int], finish: FinishReason | None) -> FinishReason | None:
        self._generated += len(token_ids)
        is_stop_token = finish == "stop" and set(token_ids) <= set(self._sampling.stop_token_ids)
        if matched := self._detokenizer.update(token_ids, is_stop_token):
            finish = "stop"
        text = self._detokenizer.get_next_output_text(finished=bool(finish), delta=True)
        if self._parser:
            text = self._parser.parse(text, token_ids, self._parts, finished=bool(finish))
        self._stops.armed = self._generated > self._sampling.min_tokens
        self._parts.content.append(self._stops.push(text))
        if finish:
            self._parts.content.append(self._stops.flush())
        self._stop_string = matched or self._stops.stopped
        return "stop" if self._stop_string else finish


def _core_request(request: Request, params: Any) -> Any:
    return EngineCoreRequest(
        request_id=request.id,
        prompt_token_ids=request.token_ids,
        mm_features=None,
        sampling_params=params,
        pooling_params=None,
        arrival_time=0,
        lora_request=None,
        cache_salt=None,
        data_parallel_rank=None,
    )
