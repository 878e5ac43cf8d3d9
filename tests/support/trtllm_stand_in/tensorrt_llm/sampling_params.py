import math
from dataclasses import dataclass
from typing import Any

_RANGES = {
    "max_tokens": (1, 2**31 - 1),
    "min_tokens": (0, 2**31 - 1),
    "temperature": (0, math.inf),
    "top_p": (0, 1),
    "top_k": (0, 2**31 - 1),
    "min_p": (0, 1),
    "seed": (0, 2**64 - 1),
    "repetition_penalty": (1e-9, math.inf),
    "logprobs": (0, 20),
    "prompt_logprobs": (0, 20),
}


@dataclass(slots=True, kw_only=True)
class GuidedDecodingParams:
    grammar: str | None = None
    structural_tag: str | None = None


@dataclass(slots=True, kw_only=True)
class SamplingParams:
    end_id: int | None = None
    max_tokens: int = 32
    min_tokens: int | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    add_special_tokens: bool = True
    embedding_bias: Any = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    guided_decoding: GuidedDecodingParams | None = None

    def __post_init__(self):
        for name, (least, most) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise ValueError(f"{name} must be from {least} to {most}, got {value}")
        if not isinstance(self.stop_token_ids, list | None):
            raise TypeError("stop_token_ids must be a list")
        if self.embedding_bias is not None:
            import numpy as np  # in place of torch, which takes the same inputs

            self.embedding_bias = np.array(self.embedding_bias, dtype=np.float32)

    @property
    def _greedy_decoding(self):
        unset = self.temperature is None and self.top_p is None and self.top_k is None
        return unset or self.temperature == 0 or self.top_p == 0 or self.top_k == 1
