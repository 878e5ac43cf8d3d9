"""The engine preprocessor for TensorRT-LLM, which turns chats and text into token ids."""

from tensorrt_llm._torch.pyexecutor.config_utils import load_pretrained_config
from tensorrt_llm.inputs.utils import apply_chat_template
from tensorrt_llm.serve.chat_utils import parse_chat_messages_coroutines
from tensorrt_llm.serve.openai_protocol import ChatCompletionToolsParam

from dyn_cli.backends.common.chat_encoder import build_chat_encoder
from dyn_cli.backends.trtllm.tokenizer import load_tokenizer
from dyn_cli.core.errors import ConfigError, InvalidRequest
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.processing import Chat, Prompt, Text


class TrtllmPreprocessor:
    """Parses, renders and tokenizes prompts with the functions that `trtllm-serve` uses."""

    def __init__(self, card: ModelCard) -> None:
        if card.content_format != "auto":
            raise ConfigError(
                "TensorRT-LLM's preprocessor chooses the content format itself. Remove "
                "--chat-template-content-format, or use dyn's preprocessor."
            )
        self._tokenizer = load_tokenizer(card)
        try:
            self._config = load_pretrained_config(
                card.model_dir, trust_remote_code=card.trust_remote_code
            )
        except (ValueError, OSError) as error:
            raise ConfigError(f"TensorRT-LLM cannot read this model: {error}") from error
        self._template = card.chat_templates["default"] if card.has_custom_template else None
        self._template_kwargs = card.template_kwargs
        eos = self._tokenizer.eos_token_id
        self._eos_token_ids = () if eos is None else (eos,)
        wrapped = getattr(self._tokenizer, "tokenizer", self._tokenizer)
        self._encode_chat = build_chat_encoder(card, wrapped, self._encode_as_given)

    def encode(self, source: Chat | Text) -> Prompt:
        return (
            self._encode_chat(source) if isinstance(source, Chat) else self._encode_as_given(source)
        )

    def _encode_as_given(self, source: Chat | Text) -> Prompt:
        prompt = source.text if isinstance(source, Text) else self._render(source)
        if isinstance(prompt, str):  # a model's custom renderer may return token ids
            prompt = self._tokenizer.encode(prompt, add_special_tokens=source.add_special_tokens)
        return Prompt(list(prompt), eos_token_ids=self._eos_token_ids)

    def decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False))

    def _render(self, chat: Chat) -> str | list[int]:
        variables = self._template_kwargs | chat.template_kwargs
        if chat.continue_final_message:
            variables["continue_final_message"] = True
        try:
            tools = [ChatCompletionToolsParam.model_validate(t).model_dump() for t in chat.tools]
            conversation, loading_media, placeholders, *_ = parse_chat_messages_coroutines(
                chat.messages, self._config
            )
            loading_media.close()  # a coroutine that must not run: there are no media to load
            rendered: str | list[int] = apply_chat_template(
                model_type=self._config.model_type,
                tokenizer=self._tokenizer,
                processor=None,
                conversation=conversation,
                add_generation_prompt=chat.add_generation_prompt,
                mm_placeholder_counts=placeholders,
                tools=tools or None,
                chat_template=self._template,
                chat_template_kwargs=variables,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidRequest(f"TensorRT-LLM rejects this chat: {error}", "messages") from error
        return rendered
