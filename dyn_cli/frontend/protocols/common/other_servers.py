"""The request fields of vLLM, SGLang, llama.cpp and other servers that dyn spells differently or
lacks.

These tables apply to the top level of every API's body, after the API's own fields.
"""

from collections.abc import Mapping

UnsupportedFields = Mapping[str, tuple[object, ...]]
"""Fields for features that dyn lacks, each with the neutral values that are accepted anyway."""

_LLAMA_CPP_SAMPLERS = [
    *("penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature")
]
_VLLM: UnsupportedFields = {
    "length_penalty": (1,),
    "spaces_between_special_tokens": (True,),
    "truncation_side": ("left", "right"),  # It has no effect without `truncate_prompt_tokens`.
    **dict.fromkeys(
        (
            *("use_beam_search", "watermarking", "include_stop_str_in_output", "return_token_ids"),
            *("return_tokens_as_token_ids", "return_token_strs", "return_prompt_text"),
            *("return_weight_versions", "enable_response_messages"),
        ),
        (False,),
    ),
    **dict.fromkeys(
        ("documents", "logprob_token_ids", "logits_processors", "previous_input_messages"), ([],)
    ),
    **dict.fromkeys(
        (
            *("kv_transfer_params", "ec_transfer_params", "vllm_xargs", "repetition_detection"),
            *("mm_processor_kwargs", "media_io_kwargs"),
        ),
        ({},),
    ),
    **dict.fromkeys(
        (
            *("truncate_prompt_tokens", "prompt_logprobs", "prompt_embeds", "chat_template"),
            *("guided_whitespace_pattern", "structural_tag"),
        ),
        (),
    ),
}
_SGLANG: UnsupportedFields = {
    "separate_reasoning": (True,),
    "stream_reasoning": (True,),
    "stop_regex": ("", []),
    "watermark": (False, {}, {"enabled": False}),
    **dict.fromkeys(("regex", "ebnf", "lora_path", "extra_key", "custom_logit_processor"), ("",)),
    **dict.fromkeys(
        (
            *("no_stop_trim", "use_audio_in_video", "return_hidden_states", "return_meta_info"),
            *("return_routed_experts", "return_cached_tokens_details", "return_sampling_mask"),
            *("return_spec_tokens_details", "return_prompt_token_ids"),
            *("return_input_ids_in_sglext", "return_output_ids_in_sglext"),
            *("return_flat_raw_output_top_logprobs", "return_flat_raw_sampling_mask"),
        ),
        (False,),
    ),
    **dict.fromkeys(
        (
            *("thinking", "reasoning", "custom_params", "session_params", "images_config"),
            *("video_config", "doc_split_options"),
        ),
        ({},),
    ),
    **dict.fromkeys(
        (
            *("json_schema", "input_ids", "task", "max_dynamic_patch", "min_dynamic_patch"),
            *("routed_dp_rank", "data_parallel_rank", "disagg_prefill_dp_rank"),
            *("bootstrap_host", "bootstrap_port", "bootstrap_room", "max_thinking_tokens"),
        ),
        (),
    ),
}
_LLAMA_CPP: UnsupportedFields = {
    "grammar": ("",),
    "repeat_last_n": (64, -1),  # dyn's penalties look at the whole sequence, as with -1.
    "top_n_sigma": (-1, 0),
    "t_max_predict_ms": (-1, 0),
    "samplers": ([], _LLAMA_CPP_SAMPLERS),
    "reasoning_format": ("auto", "deepseek"),
    "parse_tool_calls": (True,),
    **dict.fromkeys(("n_predict", "thinking_budget_tokens", "reasoning_budget_tokens"), (-1,)),
    **dict.fromkeys(("repeat_penalty", "typical_p", "tfs_z", "n_cmpl"), (1,)),
    **dict.fromkeys(
        (
            *("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "min_keep"),
            *("n_probs", "n_indent"),
        ),
        (0,),
    ),
    **dict.fromkeys(("grammar_lazy", "post_sampling_probs", "return_tokens"), (False,)),
    **dict.fromkeys(("lora", "grammar_triggers", "preserved_tokens", "response_fields"), ([],)),
}
_OTHERS: UnsupportedFields = {
    **dict.fromkeys(("thinking_budget", "reasoning_budget"), (-1,)),
    **dict.fromkeys(("top_a", "top_p_min", "no_repeat_ngram_size"), (0,)),
    "early_stopping": (False,),
    "nvext": ({},),
    **dict.fromkeys(("enable_thinking", "lora_request", "disaggregated_params"), ()),
}
UNSUPPORTED_FIELDS: UnsupportedFields = {**_VLLM, **_SGLANG, **_LLAMA_CPP, **_OTHERS}
"""The fields that get a 400 from an API that does not support them itself."""

THINKING_BUDGET_NAMES = (
    *("thinking_budget", "thinking_budget_tokens", "max_thinking_tokens"),
    *("reasoning_budget", "reasoning_budget_tokens"),
)
REPLACEMENTS = {
    **dict.fromkeys(THINKING_BUDGET_NAMES, "thinking_token_budget"),
    **dict.fromkeys(("grammar", "ebnf"), "structured_outputs.grammar"),
    **dict.fromkeys(("routed_dp_rank", "data_parallel_rank"), "dyn.dp_rank"),
    **dict.fromkeys(("lora_path", "lora", "lora_request"), "the adapter's name as the model"),
    "regex": "structured_outputs.regex",
    "json_schema": "structured_outputs.json",
    "repeat_penalty": "repetition_penalty",
    "extra_key": "cache_salt",
    "input_ids": "/v1/completions, whose prompt may be token ids",
    "n_probs": "top logprobs",
}
"""What to use in place of some of the `UNSUPPORTED_FIELDS`."""

IGNORED_FIELDS = {
    # Labels, and hints about caching, streaming and diagnostics.
    *("request_id", "rid", "session_id", "custom_labels", "betas", "stream_interval"),
    *("cache_prompt", "id_slot", "n_cache_reuse", "timings_per_token", "return_progress"),
    # vLLM reads these only on its render routes.
    *("mm_payload", "return_mm_kwargs", "return_token_offsets"),
    # These only tune a feature that dyn rejects or does not have.
    *("routed_experts_prompt_start", "routed_experts_start_len", "sampling_logprobs_mode"),
    *("return_flat_raw_top_logprobs_b64", "return_flat_raw_sampling_mask_b64"),
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    *("mirostat_tau", "mirostat_eta", "xtc_threshold", "dynatemp_exponent", "n_keep", "n_discard"),
}
"""The fields that change no generated token, whatever their value."""
