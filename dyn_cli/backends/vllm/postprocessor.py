"""The engine postprocessor for vLLM, which turns token ids into text, reasoning and tool calls."""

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
from dyn_cli.backends.vllm.model_config import build_model_config, describe_error
from dyn_cli.core.errors import ConfigError, InvalidRequest
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.request import ChatContext, Delta, FinishReason, Request
from dyn_cli.processing.parsers.deltas import DeltaBuilder, OutputStream
from dyn_cli.processing.parsers.stop_strings import StopStringScanner
from dyn_cli.processing.plugins import import_parser_plugin


class VllmPostprocessor:
    """Decodes and parses output with the detokenizer and parsers that `vllm serve` uses."""

    def __init__(self, card: ModelCard) -> None:
        # dyn imports the plugins itself, because vLLM's loader only logs a failed import.
        # Both flags may name the same file, which is then imported once.
        flags_by_plugin = {plugin: flag for flag, plugin in card.parser_plugins.items()}
        for plugin, flag in flags_by_plugin.items():
            import_parser_plugin(flag, plugin)
        tool_parser, reasoning_parser = resolve_parser_names(
            card,
            "vLLM",
            ToolParserManager.list_registered(),
            ReasoningParserManager.list_registered(),
        )
        self._reasoning_parser = reasoning_parser
        self._model_config = build_model_config(card)
        is_harmony = self._model_config.hf_config.model_type == "gpt_oss"
        if not is_harmony and (tool_parser == "openai" or reasoning_parser == "openai_gptoss"):
            raise ConfigError(
                "vLLM's gpt-oss parsers work only with gpt-oss models. Use dyn's postprocessor."
            )
        try:
            self._tokenizer = cached_tokenizer_from_config(self._model_config)
            self._parser_class = ParserManager.get_parser(
                tool_parser_name=tool_parser,
                reasoning_parser_name=reasoning_parser,
                enable_auto_tools=tool_parser is not None,
                model_name=card.name,
                is_harmony=is_harmony,
                tokenizer=self._tokenizer,
            )
        except (ValueError, TypeError, RuntimeError, OSError) as error:
            raise ConfigError(
                f"vLLM cannot postprocess for this model: {describe_error(error)} Check "
                "--tool-call-parser and --reasoning-parser, or set them to `none`."
            ) from error

    def reasoning_markers(self) -> tuple[str, str] | None:
        """Return the strings that open and close the reasoning, if the parser defines both."""
        parser_class = ReasoningParserManager.get_reasoning_parser(self._reasoning_parser)
        parser = parser_class(self._tokenizer)
        markers = parser.reasoning_start_str, parser.reasoning_end_str
        return markers if all(markers) else None

    def begin(self, request: Request) -> "_VllmOutputStream":
        chat, decoding = request.chat, request.decoding
        has_reasoning = self._reasoning_parser is not None
        parser = None
        if chat and self._parser_class and (chat.tools or has_reasoning):
            parser = _VllmStreamParser(
                self._parser_class, self._tokenizer, self._model_config, request, chat
            )
        # vLLM's detokenizer would also match stop strings inside the reasoning, so in that case
        # dyn matches them itself, in the parsed content.
        stops_after_parsing = (
            parser is not None and has_reasoning and not decoding.stop_in_reasoning
        )
        params = SamplingParams(
            max_tokens=request.sampling.max_tokens,
            min_tokens=request.sampling.min_tokens,
            stop=[] if stops_after_parsing else list(decoding.stop),
            include_stop_str_in_output=decoding.include_stop_str_in_output,
            skip_special_tokens=(parser.body if parser else decoding).skip_special_tokens,
            spaces_between_special_tokens=False,
        )
        detokenizer = IncrementalDetokenizer.from_new_request(
            self._tokenizer, _build_core_request(request, params)
        )
        stops = StopStringScanner(
            decoding.stop if stops_after_parsing else (),
            keep_match=decoding.include_stop_str_in_output,
        )
        return _VllmOutputStream(request, detokenizer, parser, stops)


class _VllmStreamParser:
    """vLLM's combined reasoning and tool-call parser, for one response."""

    def __init__(
        self,
        parser_class: Any,
        tokenizer: Any,
        model_config: Any,
        request: Request,
        chat: ChatContext,
    ) -> None:
        try:
            body = ChatCompletionRequest(
                messages=[],
                tools=chat.tools or None,
                chat_template_kwargs=chat.template_kwargs,
                skip_special_tokens=request.decoding.skip_special_tokens,
            )
        except ValueError as error:
            raise InvalidRequest(
                f"vLLM rejects these tools: {describe_error(error)}", "tools"
            ) from error
        self._prompt = request.token_ids
        self._call_indices: dict[int, int] = {}  # from vLLM's call index to a gapless one
        self._parser = parser_class(
            tokenizer,
            body.tools,
            chat_template_kwargs=chat.template_kwargs,
            model_config=model_config,
        )
        self._parser.set_prompt_token_ids(self._prompt)
        self.body = self._parser.adjust_request(body)
        """The chat request as the parser adjusted it, which may turn off `skip_special_tokens`."""

    def parse(
        self, text: str, token_ids: list[int], builder: DeltaBuilder, *, finished: bool
    ) -> str:
        """Add the new reasoning and tool calls to `builder`, and return the new content."""
        message = self._parser.parse_delta(
            text, token_ids, self.body, prompt_token_ids=self._prompt, finished=finished
        )
        if message is None:
            return ""
        builder.add_reasoning(message.reasoning or "")
        for call in message.tool_calls or ():
            if call.function is not None:
                if call.index not in self._call_indices:
                    self._call_indices[call.index] = len(self._call_indices)
                    builder.begin_call(call.function.name or "")
                builder.add_arguments(call.function.arguments or "", self._call_indices[call.index])
        return str(message.content or "")


class _VllmOutputStream(OutputStream):
    """Turns one sequence's tokens into deltas: detokenize, parse, then match stop strings."""

    def __init__(
        self,
        request: Request,
        detokenizer: Any,
        parser: _VllmStreamParser | None,
        stops: StopStringScanner,
    ) -> None:
        self._sampling = request.sampling
        self._detokenizer = detokenizer
        self._parser = parser
        self._stops = stops
        self._builder = DeltaBuilder()
        self._num_generated = 0
        self._stop_string: str | None = None

    def push_ordered(self, token_ids: list[int], finish: FinishReason | None) -> list[Delta]:
        # Feed one token at a time: some of vLLM's parsers lose a call that arrives in one piece.
        for used, token_id in enumerate(token_ids, 1):
            ended = self._step([token_id], finish if used == len(token_ids) else None)
            if ended:
                return self._builder.take_deltas(token_ids[:used], ended, self._stop_string)
        return self._builder.take_deltas(token_ids, self._step([], finish) if finish else None)

    def _step(self, token_ids: list[int], finish: FinishReason | None) -> FinishReason | None:
        """Process at most one token, and return the finish reason if the sequence ends here."""
        self._num_generated += len(token_ids)
        is_stop_token = finish == "stop" and set(token_ids) <= set(self._sampling.stop_token_ids)
        matched = self._detokenizer.update(token_ids, is_stop_token)
        if matched:
            finish = "stop"
        text = self._detokenizer.get_next_output_text(finished=bool(finish), delta=True)
        if self._parser:
            text = self._parser.parse(text, token_ids, self._builder, finished=bool(finish))
        self._stops.armed = self._num_generated > self._sampling.min_tokens
        self._builder.add_content(self._stops.push(text))
        if finish:
            self._builder.add_content(self._stops.flush())
        self._stop_string = matched or self._stops.stopped
        return "stop" if self._stop_string else finish


def _build_core_request(request: Request, params: Any) -> Any:
    """Return the `EngineCoreRequest` that vLLM's detokenizer is constructed from."""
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
