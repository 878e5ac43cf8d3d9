model: HuggingFaceTB/SmolLM2-135M-Instruct
backend: trtllm

dyn-workers: 2
dyn-router: kv

max_seq_len: 2048
enable_chunked_prefill: true
kv_cache_config:
  free_gpu_memory_fraction: 0.8
