from dataclasses import dataclass


@dataclass(slots=True, kw_only=True)
class DisaggregatedParams:
    request_type: str | None = None
    first_gen_tokens: list | None = None
    first_gen_log_probs: list | None = None
    ctx_request_id: int | None = None
    opaque_state: bytes | None = None
    disagg_request_id: int | None = None
