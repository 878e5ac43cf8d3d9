from tensorrt_llm.llmapi.llm_args import KvCacheConfig


def update_llm_args_with_extra_dict(llm_args, llm_args_dict, extra_llm_api_options=None):
    """Merge the two dicts. The second overrides the first, and is changed in place."""
    if "kv_cache_config" in llm_args_dict:
        llm_args_dict["kv_cache_config"] = KvCacheConfig(**llm_args_dict["kv_cache_config"])
    return llm_args | llm_args_dict
